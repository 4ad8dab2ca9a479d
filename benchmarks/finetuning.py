"""The peer of --config=auto: fine-tunes SigLIP 2 with Transformers, and scores it after given times.

    python -m benchmarks.finetuning train.tsv test.tsv --minutes 10 30

Both towers train, with the model's own sigmoid loss. The rate is constant after a warm-up, so one run serves all the
times. The clock counts only the steps.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

import lit_jax
from input_pipeline.images import decoding
from input_pipeline.pairs import Pairs
from input_pipeline.sources import Options, read_pairs

WARMUP_STEPS = 4


def batches(pairs: Pairs, size: int, processor: Any) -> Iterator[Any]:
    """Yields batches of different images, each with one of its captions, for ever."""
    rng = np.random.default_rng(0)
    while True:
        images = rng.permutation(len(pairs.pictures))
        for first in range(0, len(images) - size + 1, size):
            chosen = images[first : first + size].tolist()
            rows = [rng.choice(np.flatnonzero(pairs.picture == image)) for image in chosen]
            yield processor(
                text=[caption.lower() for caption in pairs.captions.take(rows).to_pylist()],
                images=[decoding.decode(pairs.pictures.open(image)) for image in chosen],
                padding="max_length",
                max_length=64,
                truncation=True,
                return_tensors="pt",
            )


def mean_recall(model: Any, processor: Any, test: str) -> float:
    """Scores the weights by the same code as our own models."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return lit_jax.evaluate(lit_jax.load(folder), pairs=test, protocol="papers").scores["mean_recall"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--minutes", type=float, nargs="+", required=True)
    parser.add_argument("--model", default="google/siglip2-base-patch16-224")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    flags = parser.parse_args()

    model = transformers.AutoModel.from_pretrained(flags.model).train()
    processor = transformers.AutoProcessor.from_pretrained(flags.model)
    # The table of tokens is half of the weights, and updating it would cost time for the few rows that are used.
    model.text_model.embeddings.token_embedding.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, flags.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARMUP_STEPS))

    stream = batches(read_pairs(flags.train, Options()), flags.batch_size, processor)
    seconds, steps = 0.0, 0
    for minutes in sorted(flags.minutes):
        while seconds < 60 * minutes:
            began = time.perf_counter()
            model(**next(stream), return_loss=True).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            seconds += time.perf_counter() - began
            steps += 1
        score = mean_recall(model, processor, flags.test)
        print(f"{seconds / 60:.1f} minutes, {steps} steps: mean recall {100 * score:.1f}", flush=True)


if __name__ == "__main__":
    main()
