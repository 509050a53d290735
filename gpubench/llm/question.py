"""From what `llm` is asked to the suite that answers it on one device."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, blaming
from gpubench.llm.advice import largest_batch, what_would_fit
from gpubench.llm.deployment import Work, deploy
from gpubench.llm.shapes import Shapes, bundled_models, load_shapes
from gpubench.ops import PRECISIONS
from gpubench.suite import Suite
from gpubench.suite.model import Layer
from gpubench.suite.names import dtype_name
from gpubench.suite.serving import PREFILL, Serving, decoding

USUAL_BATCHES = 1, 8, 32
_MOST = 2**24  # of sequences, tokens or devices


@dataclass(frozen=True)
class Question:
    """Each field is the option of that name."""

    model: str
    batches: Sequence[int] = USUAL_BATCHES
    prompt: int = 1024
    generate: int = 256
    dtype: str | None = None
    weights: str | None = None
    gpus: int = 1
    price: float | None = None

    def __post_init__(self) -> None:
        counts = [("prompt", self.prompt), ("generate", self.generate), ("gpus", self.gpus)]
        for name, count in (*counts, *(("batch", batch) for batch in self.batches)):
            if not 1 <= count <= _MOST:
                raise InputError(f"--{name}: must be from 1 to {_MOST:,}, got {count}")

    def precision(self) -> tuple[str | None, str | None]:
        """The dtype and the weights that are asked for. fp8 is a format of the weights, beside bfloat16."""
        with blaming("--dtype"):
            dtype = self.dtype and dtype_name(self.dtype)
        if not (dtype and PRECISIONS[dtype].scaled):
            return dtype, self.weights
        if dtype != "float8_e4m3":
            raise InputError(f"--dtype: a model's products cannot run in {dtype}; fp8 is float8_e4m3")
        if (weights := self.weights or "fp8").strip().lower() not in ("fp8", "fp8_block"):
            raise InputError(f"--dtype fp8 makes the weights fp8, which contradicts --weights {weights}")
        return "bfloat16", weights

    def shapes(self) -> Shapes:
        """Reads the model, and refuses what no device could run."""
        (dtype, weights), shapes = self.precision(), load_shapes(self.model, self.prompt, self.generate)
        deploy(shapes, dtype or shapes.dtype, weights, self.gpus)
        return shapes


def names_a_model(source: str) -> bool:
    """Whether it is what `llm` takes, and not a suite."""
    return source.lower() in bundled_models() or source.lower().endswith(".json") or os.path.isdir(source)  # noqa: PTH112


def _dtype_on(device: DeviceInfo, wanted: str) -> tuple[str, list[str]]:
    """With a note, if the device has no kernels in the one that is wanted."""
    if device.kind == "cpu" and wanted != "float32":
        return "float32", [f"A CPU has kernels only in float32, so the model runs in that and not in {wanted}."]
    if device.kind == "cuda" and device.sm < 80 and (instead := {"bfloat16": "float16", "tf32": "float32"}.get(wanted)):
        return instead, [f"This GPU has no {wanted}, so the model runs in {instead}."]
    return wanted, []


def _layers(step_name: str, prefix: str, work: Work) -> Iterator[Layer]:
    for one in work.layers:
        choices = (one.op.batch,), (one.dtype,), ("forward",)
        yield Layer(f"{prefix}.{one.name}", one.op, *choices, {}, {}, one.repeat, tied=one.tied, step_name=step_name)


def suite_for(question: Question, shapes: Shapes, device: DeviceInfo) -> Suite:
    """The prompt's step, and a decoding step for each batch that fits. If none does, it has no layers."""
    asked, weights = question.precision()
    (dtype, notes), batches = _dtype_on(device, asked or shapes.dtype), sorted(set(question.batches))
    deployment = deploy(shapes, dtype, weights, question.gpus)
    largest = largest_batch(deployment, device)
    fitting = [batch for batch in batches if batch <= largest]
    steps = [(decoding(batch), f"decode{batch}", deployment.decode(batch)) for batch in fitting]
    if steps:
        steps.insert(0, (PREFILL, PREFILL, deployment.prefill()))
    serving = Serving(
        model=shapes.name,
        dtype=dtype,
        weights=deployment.weights,
        batches=batches,
        prompt=question.prompt,
        generate=question.generate,
        gpus=question.gpus,
        price=question.price,
        parameters=shapes.parameters,
        weight_bytes=deployment.weight_bytes,
        cache_bytes=deployment.cache_bytes,
        largest_batch=largest,
        advice=None if fitting else what_would_fit(shapes, dtype, weights, question.gpus, batches[0], device),
        notes=[*notes, *shapes.notes, *deployment.notes],
    )
    return Suite(
        "-".join(filter(None, [shapes.name, deployment.weights, f"on-{question.gpus}" if question.gpus > 1 else ""])),
        question.model,
        tuple(layer for step in steps for layer in _layers(*step)),
        is_model=True,
        omissions=tuple(one for *_, work in steps for one in work.omissions),
        counted_parameters=shapes.parameters,
        serving=serving,
    )
