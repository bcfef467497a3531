"""The `[data]` and `[model]` tables of a job. `docs/own-data.md` describes each setting."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedloom.common.config import Settings
from fedloom.job.fields import (
    CASE_INSENSITIVE,
    Count,
    Name,
    NonNegative,
    Positive,
    UnitInterval,
    build_choice_validator,
    is_function_reference,
)
from fedloom.job.table import TableSchema

DATASETS = ("digits", "mnist", "fashion-mnist", "cifar10", "tiny-imagenet", "text", "table", "images")
MODELS = ("mlp", "cnn", "cnn3", "lenet", "resnet18-light", "resnet18", "lstm", "linear")
MAX_CLASSES = 1000

ClientCount = Annotated[Count, Field(le=100_000)]
InputType = Literal["float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64", "bool"]

_DATASETS_BY_KEY = {
    "table": ("table",),
    "files": ("table", "images"),
    "shape": ("images", "module:function"),
    "classes": ("images", "module:function"),
    "dtype": ("module:function",),
}
"""The values of `dataset` with which each of these keys is allowed."""


class DataSettings(Settings):
    """The dataset, and how an experiment partitions it among clients."""

    dataset: Annotated[str, build_choice_validator(DATASETS)] = "digits"
    name: Name | None = None
    path: str | None = None
    files: tuple[str, ...] = ()
    clients: ClientCount = 10
    samples_per_client: Count | None = None
    portions: tuple[Annotated[Count, Field(le=1000)], ...] = ()
    beta: UnitInterval | None = None
    dirichlet: Annotated[Positive, Field(ge=0.001)] | None = None
    test_samples: Count | None = None
    test_share: Annotated[UnitInterval, Field(gt=0, lt=1)] = 0.2
    vocabulary: Annotated[Count, Field(ge=3, le=50_000)] = 10_000
    sequence_length: Annotated[Count, Field(le=4096)] = 32
    table: TableSchema | None = None
    shape: tuple[Count, ...] | None = None
    dtype: InputType | None = None
    classes: Annotated[tuple[str, ...], Field(max_length=MAX_CLASSES)] = ()

    @property
    def paths(self) -> list[Path]:
        """One file or directory per client if `files` is set, or else the single path that all clients share."""
        directory = Path(self.path or "").expanduser()
        return [directory / Path(file).expanduser() for file in self.files] or [directory]

    @model_validator(mode="before")
    @classmethod
    def _default_clients_to_file_count(cls, values: Any) -> Any:
        files = values.get("files") if isinstance(values, dict) else None
        return {"clients": len(files), **values} if files and isinstance(files, list | tuple) else values

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        dataset_type = "module:function" if is_function_reference(self.dataset) else self.dataset
        for key, allowed_types in _DATASETS_BY_KEY.items():
            if getattr(self, key) and dataset_type not in allowed_types:
                raise ValueError(f'{key} goes only with dataset = "{allowed_types[0]}". Set that, or remove {key}.')
        if dataset_type == "table" and not self.table:
            raise ValueError("a table needs its schema under [data.table]. `fedloom init --table` suggests one.")
        if dataset_type == "images" and self.shape and (len(self.shape) != 3 or self.shape[0] not in (1, 3)):
            raise ValueError("the shape of images is [channels, height, width], with 1 or 3 channels.")
        if self.files and len(self.files) != self.clients:
            raise ValueError(f"there are {len(self.files)} files, one a client. Remove clients = {self.clients}.")
        if self.beta is not None and self.dirichlet is not None:
            raise ValueError("beta and dirichlet are two ways to split the data. Keep one of them.")
        if len(self.portions) > self.clients:
            raise ValueError(f"there are {len(self.portions)} portions for {self.clients} clients. Remove some.")
        if (self.beta or self.dirichlet or self.portions) and (self.files or dataset_type == "text"):
            raise ValueError(
                "each client has its own file or text, so the data is not partitioned. Remove beta, dirichlet and "
                "portions."
            )
        return self


class LossSettings(Settings):
    """The loss function that training minimises."""

    loss: Annotated[Literal["cross-entropy", "focal", "mse", "mae", "huber"], CASE_INSENSITIVE] | None = None
    class_weights: Annotated[tuple[NonNegative, ...], Field(max_length=MAX_CLASSES)] = ()

    @property
    def is_regression(self) -> bool:
        """Whether `loss` is a regression loss."""
        return self.loss in ("mse", "mae", "huber")


class ModelSettings(LossSettings):
    """The model's architecture (`name`), its initial checkpoint (`start`) and its loss."""

    name: Annotated[str, build_choice_validator(MODELS)] = "mlp"
    start: str | None = None
