"""Training on a CUDA GPU."""

import pytest
import torch

import fedloom
from fedloom.data.samples import SampleSchema
from fedloom.training import devices
from fedloom.training.gradients import compute_gradients
from fedloom.training.loop import get_trainable_parameters
from fedloom.training.torch_model import TorchModel
from tests.core.synthetic_rounds import make_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU")


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet18-light"])
def test_a_captured_graph_gives_the_eager_gradients_and_buffers(model):
    cuda = torch.device("cuda")
    torch_model = TorchModel(model, SampleSchema(shape=(3, 32, 32), dtype="uint8", class_count=10), cuda, seed=0)
    initial_weights, parameters = torch_model.get_weights(), get_trainable_parameters(torch_model)

    def run_three_steps(is_full_batch):
        torch_model.load_weights(initial_weights)
        torch_model.module.train()
        tensors = []
        with devices.seed_generators(0, cuda), torch.no_grad():
            for _ in range(3):
                inputs, targets = torch.rand(16, 3, 32, 32).to(cuda), torch.randint(10, (16,)).to(cuda)
                gradients = compute_gradients(torch_model, parameters, inputs, targets, is_full_batch)
                tensors += [gradient.clone() for gradient in gradients]
                torch._foreach_add_(parameters, gradients, alpha=-0.01)
        return tensors + [buffer.clone() for buffer in torch_model.module.buffers()]

    torch.testing.assert_close(run_three_steps(is_full_batch=True), run_three_steps(is_full_batch=False))


def test_a_job_is_deterministic(tmp_path):
    attack = {"clients": [0], "start_round": 2}
    job = make_job("default", device="cuda", rounds=3, model__name="cnn", train__batch_size=16, attack=attack)
    first, second = (fedloom.simulate(job, tmp_path / name) for name in "ab")
    assert first.device.startswith("cuda") and first.model_sha256 == second.model_sha256
