"""Deriving the sample schema from a job's settings, without reading any data."""

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.job import DataSettings, Job

_BUILT_IN_SHAPES_AND_CLASS_COUNTS = {
    "digits": ((1, 8, 8), 10),
    "mnist": ((1, 28, 28), 10),
    "fashion-mnist": ((1, 28, 28), 10),
    "cifar10": ((3, 32, 32), 10),
    "tiny-imagenet": ((3, 64, 64), 200),
}


def build_schema(data: DataSettings, regression: bool = False) -> SampleSchema:
    """Build the schema that `data` implies. Raise `UserError` if `data.shape` or `data.classes` is needed but unset."""
    if data.table:
        width = sum(column.width for column in data.table.features.values())
        return SampleSchema(
            shape=(width,), dtype="float32", class_count=len(data.table.label.class_names) or 1, table=data.table
        )
    if data.dataset == "text":
        return SampleSchema(
            shape=(data.sequence_length,), dtype="int64", class_count=1, vocabulary_size=data.vocabulary
        )
    if data.dataset in _BUILT_IN_SHAPES_AND_CLASS_COUNTS:
        return SampleSchema(
            shape=_BUILT_IN_SHAPES_AND_CLASS_COUNTS[data.dataset][0],
            dtype="uint8",
            class_count=_BUILT_IN_SHAPES_AND_CLASS_COUNTS[data.dataset][1],
        )
    is_images = data.dataset == "images"
    class_names = () if regression and not is_images else data.classes
    if data.shape is None or (len(class_names) < 2 and (is_images or not regression)):
        raise UserError(
            "The job does not say what its samples look like. Set data.shape to one sample's shape, and "
            "data.classes to the names of two or more classes."
        )
    dtype = data.dtype or ("uint8" if is_images else "float32")
    return SampleSchema(shape=data.shape, dtype=dtype, class_count=len(class_names) or 1, class_names=class_names)


def check_task_settings(job: Job, schema: SampleSchema) -> None:
    """Raise `UserError` if `job` has a setting that needs classes, or an accuracy, that the task does not have."""
    class_settings = {"pool.alpha": job.pool.alpha, "data.beta": job.data.beta, "data.dirichlet": job.data.dirichlet}
    accuracy_settings = {"target_accuracy": job.target_accuracy, "federation.min_accuracy": job.federation.min_accuracy}
    if schema.class_count == 1:
        for key, value in (class_settings | (accuracy_settings if schema.is_regression else {})).items():
            if value:
                target = "words" if schema.vocabulary_size else "a number"
                raise UserError(f"{key} needs classes, but the job predicts {target}. Remove it.")
