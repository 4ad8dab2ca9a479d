"""SigLIP's scores here, and from CLIP_benchmark's own evaluation code running Transformers' model."""

import csv
import json

import pytest
from PIL import Image

from lit_jax import formats
from lit_jax.evaluation.benchmarks.published import installed
from lit_jax.evaluation.run import evaluate
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from tests import toys

SIGLIP = "google/siglip-base-patch16-224"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not installed("clip_benchmark"), reason="needs clip-benchmark")]


class Peer:
    def __init__(self):
        import transformers

        self.model = transformers.AutoModel.from_pretrained(SIGLIP).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(SIGLIP)

    def pixels(self, picture):
        return self.processor(images=picture.convert("RGB"), return_tensors="pt").pixel_values[0]

    def tokenize(self, texts):
        return self.processor(text=texts, padding="max_length", truncation=True, return_tensors="pt").input_ids

    def encode_image(self, pixels):
        return self.model.vision_model(pixel_values=pixels).pooler_output

    def encode_text(self, ids):
        return self.model.text_model(input_ids=ids).pooler_output


@pytest.fixture(scope="module")
def ours():
    """On one device: each of the tests' eight would get its own copy of the weights, and its own batch."""
    return Model(formats.load_model(SIGLIP), Compute(), toys.mesh(1))


@pytest.fixture(scope="module")
def peer():
    return Peer()


def agree(found, wanted):
    print(found, wanted, sep="\n", flush=True)
    assert {name: found.scores[name] for name in wanted} == pytest.approx(wanted, abs=0.003)


def test_recall_on_a_hundred_flickr8k_images(real_data, ours, peer, tmp_path):
    from clip_benchmark.metrics import zeroshot_retrieval
    from torch import stack

    captions = {}
    with (real_data / "flickr8k/val.tsv").open(newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            captions.setdefault(real_data / "flickr8k" / row["filepath"], []).append(row["title"])
    chosen = list(captions)[:100]
    with (tmp_path / "part.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("filepath", "title"), *((path, c) for path in chosen for c in captions[path])])
    found = evaluate(ours, pairs=tmp_path / "part.csv", protocol="papers")

    parts = (chosen[first : first + 10] for first in range(0, 100, 10))
    batches = [(stack([peer.pixels(Image.open(p)) for p in part]), [captions[p] for p in part]) for part in parts]
    theirs = zeroshot_retrieval.evaluate(peer, batches, peer.tokenize, "cpu", amp=False, recall_k_list=[1, 5, 10])
    ways = {"text_to_image": "image", "image_to_text": "text"}
    agree(found, {f"{way}_r{k}": theirs[f"{ways[way]}_retrieval_recall@{k}"] for way in ways for k in (1, 5, 10)})


def test_zero_shot_on_cifar10(real_data, ours, peer):
    from clip_benchmark.metrics import zeroshot_classification
    from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    found = evaluate(ours, f"cifar10={real_data / 'cifar10'}")
    print(found, flush=True)

    file = installed("clip_benchmark") / "datasets/en_zeroshot_classification_templates.json"
    templates, data = json.loads(file.read_text())["cifar10"], ImageFolder(real_data / "cifar10", peer.pixels)
    classes = zeroshot_classification.zero_shot_classifier(peer, peer.tokenize, data.classes, templates, "cpu", False)
    logits, labels = zeroshot_classification.run_classification(peer, classes, DataLoader(data, 20), "cpu", False)
    wanted = {f"top{k}": top_k_accuracy_score(labels, logits, k=k) for k in (1, 5)}
    wanted["mean_per_class"] = balanced_accuracy_score(labels, logits.argmax(1))
    agree(found, {f"cifar10/zero_shot_{name}": score for name, score in wanted.items()})
