"""The FLD paper's model for next-word prediction."""

from torch import Tensor, nn

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema

_HIDDEN_SIZE, _DROPOUT = 200, 0.2


class NextWordLSTM(nn.Module):
    """Two LSTM layers between tied input and output embeddings."""

    def __init__(self, schema: SampleSchema) -> None:
        super().__init__()
        if not schema.vocabulary_size:
            raise UserError('model.name: "lstm" predicts words. Set data.dataset to "text", or choose another model.')
        self.encoder = nn.Embedding(schema.vocabulary_size, _HIDDEN_SIZE)
        self.rnn = nn.LSTM(_HIDDEN_SIZE, _HIDDEN_SIZE, num_layers=2, dropout=_DROPOUT, batch_first=True)
        self.decoder = nn.Linear(_HIDDEN_SIZE, schema.vocabulary_size)
        self.drop = nn.Dropout(_DROPOUT)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return next-word scores shaped [batch, sequence, vocabulary]."""
        hidden_states = self.rnn(self.drop(self.encoder(tokens)))[0]
        scores: Tensor = self.decoder(self.drop(hidden_states))
        return scores
