"""Each tower as serialised StableHLO (`jax.export`), with its weights in a file beside it."""

from pathlib import Path

import jax

from lit_jax.formats import model_folder
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.export import graphs

USAGE = f"""```sh
pip install jax flatbuffers safetensors pillow "tokenizers<1" sentencepiece ftfy
python example.py photo.jpg "a dog on a beach" "a cat"
```

`image.stablehlo` and `text.stablehlo` open with `jax.export.deserialize`, in JAX {jax.__version__} or later.
Each takes the dict in its `.safetensors` file first.

{graphs.INTERFACE}"""

check = graphs.check


def write(model: Bundle, folder: Path, hub_id: str | None) -> None:
    for side, graph in graphs.towers(model).items():
        exported = jax.export.export(jax.jit(graph.function), platforms=graphs.PLATFORMS)(*graph.arguments)
        (folder / f"{side}.stablehlo").write_bytes(exported.serialize())
        model_folder.save_weights(graph.weights, folder / f"{side}.safetensors")
    graphs.write_companions(model, folder, "with_jax.py")
