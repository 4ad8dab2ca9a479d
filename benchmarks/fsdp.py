"""Prints a device's peak memory with and without FSDP, by the compiler's figures for 8 simulated CPU devices.

python -m benchmarks.fsdp --depth=80 scan scan,remat,microbatches unrolled
"""

import argparse

import jax

from lit_jax import config, sharding
from lit_jax.training.build import abstract_step

DEVICES = 8
OPTIONS = {
    "unrolled": {},
    "scan": {"scan_layers": True},
    "remat": {"remat": True},
    "microbatches": {"microbatch_size": 2},
    "float32": {"precision": "float32"},
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fsdp", description=__doc__)
    parser.add_argument("settings", nargs="+", help=f"each a list of {', '.join(OPTIONS)}, joined by commas")
    parser.add_argument("--depth", type=int, default=80, help="of the image tower, whose blocks are ViT-g's")
    arguments = parser.parse_args()
    if unknown := set(",".join(arguments.settings).split(",")) - set(OPTIONS):
        parser.error(f"unknown settings: {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)

    fields = {"locking": "uu", "precision": "bfloat16", "batch_size": 4 * DEVICES}
    fields |= {"image.variant": "g/32", "image.depth": arguments.depth, "image.head": "linear"}
    fields |= {"text.variant": "Ti", "text.depth": 1, "text.max_tokens": 16, "text.tokenizer": "wordpiece"}
    print(f"| Settings | Weights | fsdp=1 | fsdp={DEVICES} | Ratio |\n|---|---|---|---|---|")
    for setting in arguments.settings:
        changes = {name: value for option in setting.split(",") for name, value in OPTIONS[option].items()}
        settings = config.build(config.defaults(), fields | changes)
        whole, split = (abstract_step(settings, sharding.make_mesh(fsdp=fsdp)) for fsdp in (1, DEVICES))
        weights = sum(weight.size for weight in whole.arguments[0].weights.values())
        peaks = " | ".join(f"{step.memory / 2**30:.2f} GiB" for step in (whole, split))
        print(f"| {setting} | {weights / 1e9:.2f}B | {peaks} | {split.memory / whole.memory:.3f} |", flush=True)


if __name__ == "__main__":
    main()
