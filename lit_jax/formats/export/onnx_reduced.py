"""The ONNX export in float16 or int8, made by ONNX Runtime's own tools, and measured against float32."""

import dataclasses
import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from input_pipeline.sources import demo
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.export import graphs, onnx
from lit_jax.formats.export.target import Notes, require

log = logging.getLogger(__name__)

SAMPLES = 32
_DOUBTFUL = 0.98  # a mean cosine below this draws a warning
_BROKEN = 0.9  # and one below this is refused


@dataclasses.dataclass
class Reduced:
    """A format whose graphs are the float32 ones after `convert`."""

    precision: str
    convert: Callable[[Path, Path], None]
    USAGE: str = onnx.USAGE

    def check(self, model: Bundle) -> None:
        onnx.check(model)

    def write(self, model: Bundle, folder: Path, hub_id: str | None) -> Notes:
        from lit_jax.formats.export import jaxpr_to_onnx

        samples = _samples(model)
        agreement = {}
        for side, graph in graphs.towers(model).items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                exact = Path(scratch) / f"{side}.onnx"
                reduced = folder / f"{side}.onnx"
                jaxpr_to_onnx.write(graph, exact)
                self.convert(exact, reduced)
                inputs = {name: samples[name] for name in graph.inputs}
                cosines = _cosines(_embed(exact, inputs), _embed(reduced, inputs))
            require(np.isfinite(cosines).all(), f"its {side} tower overflows in {self.precision}")
            mean = float(cosines.mean())
            require(mean >= _BROKEN, f"in {self.precision} its {side}s' mean cosine with float32 is only {mean:.2f}")
            agreement[side] = {"mean_cosine": mean, "least_cosine": float(cosines.min())}
        graphs.write_companions(model, folder, "with_onnxruntime.py")

        figures = []
        for side, found in agreement.items():
            figures.append(f"{found['mean_cosine']:.4f} for {side}s (least {found['least_cosine']:.4f})")
        notice = f"On {SAMPLES} samples, {self.precision}'s mean cosine with float32 is {' and '.join(figures)}."
        if any(found["mean_cosine"] < _DOUBTFUL for found in agreement.values()):
            notice += " That may cost recall: compare the two on your own data."
            log.warning("%s", notice)
        else:
            log.info("%s", notice)
        return Notes(notice, {"agreement": agreement})


def _to_int8(source: Path, target: Path) -> None:
    """Quantises the blocks' products and the table of tokens dynamically, which needs no calibration data."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load(source, load_external_data=False).graph
    # What lies outside the blocks is a sliver of the work. An image tower's first block has activations far above
    # the rest, and in DINOv2-small causes half of the whole error.
    large = re.compile(r"text\.tokens|text\..*blocks\..*|image\..*blocks\.[1-9].*")
    exact = [node.name for node in graph.node if not any(map(large.fullmatch, node.input))]
    root = logging.getLogger()  # the tool logs advice there, which would also install a handler
    handlers = root.handlers
    root.handlers = [logging.NullHandler()]
    try:
        quantization.quantize_dynamic(
            source,
            target,
            op_types_to_quantize=["MatMul", "Gather"],
            nodes_to_exclude=exact,
            per_channel=True,
            reduce_range=True,  # weights of 7 bits: without VNNI, x86 adds pairs of products in 16 bits, and saturates
            use_external_data_format=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    finally:
        root.handlers = handlers


def _to_float16(source: Path, target: Path) -> None:
    """Converts weights and activations to float16. The inputs and the embeddings keep their types."""
    from onnxruntime.transformers import float16, onnx_model

    model = onnx_model.OnnxModel(float16.convert_float_to_float16(str(source), keep_io_types=True))
    model.save_model_to_file(str(target), use_external_data_format=True)


def text_inputs(model: Bundle, texts: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the inputs of the text graph."""
    ids, lengths = model.tokenizer(texts)
    padded = np.pad(ids, [(0, 0), (0, model.tokenizer.framing.max_tokens - ids.shape[1])])
    return {"ids": padded.astype(np.int32), "lengths": lengths.astype(np.int32)}


def _samples(model: Bundle) -> dict[str, np.ndarray]:
    """Returns inputs for both graphs: emoji and their names, the only real pairs that every installation has."""
    pairs = demo.read("demo:emoji/val")
    return text_inputs(model, pairs.captions[:SAMPLES].to_pylist()) | {
        "pixels": np.stack([model.preprocessing(pairs.pictures.open(index)) for index in range(SAMPLES)]),
        "features": np.random.default_rng(0).standard_normal((SAMPLES, model.spec.image.width), np.float32),
    }


def _embed(path: Path, inputs: dict[str, np.ndarray]) -> Float[np.ndarray, "samples width"]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    batches = ({name: x[start : start + 8] for name, x in inputs.items()} for start in range(0, SAMPLES, 8))
    return np.concatenate([session.run(["embeddings"], batch)[0] for batch in batches])


def _cosines(left: Float[np.ndarray, "n width"], right: Float[np.ndarray, "n width"]) -> Float[np.ndarray, " n"]:
    with np.errstate(invalid="ignore"):  # an overflow before the last normalisation gives zeros
        return np.sum(left * right, axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


FLOAT16 = Reduced("float16", _to_float16)
INT8 = Reduced("int8", _to_int8)
