"""Google's published .npz files: where they are, what they hold, and a cache of those that were fetched."""

import dataclasses
import http.client
import re
import urllib.request
from pathlib import Path

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.text.vocabulary import Placeholder
from lit_jax.formats import big_vision
from lit_jax.formats.bundle import Bundle, ImageTower, built_in
from lit_jax.models import sizes
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import HeadSpec, ImageSpec, TwoTowerSpec
from lit_jax.models.vit import ViTSpec
from lit_jax.runtime import progress

STORAGE = "https://storage.googleapis.com"
_PUBLIC = re.compile(r"(?:gs://|https://storage\.googleapis\.com/)((?:vit|bit|mixer)_models(?:/\w[\w.-]*)+)")


def _vit(variant: str, size: int = 224) -> ViTSpec:
    return dataclasses.replace(sizes.image_tower("vit", variant, size), resize_as="big_vision")


def _bert(variant: str) -> TextSpec:
    spec = sizes.text_tower("bert", variant, 30_522, 512)
    return dataclasses.replace(spec, encoder=dataclasses.replace(spec.encoder, activation="gelu_tanh"))


def _lit(image: ViTSpec, text: TextSpec, image_head: bool = False) -> TwoTowerSpec:
    width = image.width
    head = HeadSpec("linear", width, width, bias=True) if image_head else HeadSpec("none", width, width)
    return TwoTowerSpec(image, text, head, HeadSpec("linear", text.width, width, bias=True))


LIT = {
    "LiT-B16B": _lit(_vit("B/16"), _bert("B"), image_head=True),
    "LiT-B16B_2": _lit(_vit("B/16"), _bert("B")),
    "LiT-L16L": _lit(_vit("L/16"), _bert("L")),
    "LiT-L16S": _lit(_vit("L/16"), sizes.text_tower("plain", "S", 16_000, 16)),
    "LiT-L16Ti": _lit(_vit("L/16"), sizes.text_tower("plain", "Ti", 16_000, 16)),
}


def is_npz(name: str) -> bool:
    if files.is_remote(name) and name.endswith(f"/{big_vision.EXPORT}"):  # our export is fetched as a whole folder
        return not (files.path(name).parent / "model.json").is_file()
    return name.lower().endswith(".npz") or bool(_lit_name(name))


def locate(name: str, vocabulary: bool) -> Path:
    """Returns the .npz on disk. With `vocabulary`, its vocabulary is brought beside it, if it has one."""
    lit = _lit_name(name)
    if lit:
        if vocabulary:
            suffix = big_vision.vocabulary_suffix(built_in(LIT[lit].text))
            _fetch(f"vit_models/lit/{lit}{suffix}")
        return _fetch(f"vit_models/lit/{lit}.npz")
    public = _PUBLIC.fullmatch(name)
    if public:
        return _fetch(public[1])
    path = files.path(name)
    if not path.is_file():
        raise InputError(f"{name} does not exist.")
    copy = files.local(path)
    for beside in (path.with_suffix(".txt"), path.with_suffix(".model")):
        if vocabulary and files.is_remote(path) and beside.is_file():
            files.copy_file(beside, copy.with_name(beside.name))
    return copy


def outline_model(name: str) -> Bundle | None:
    """Returns a released model without its weights, from its name alone. Any other name gives None."""
    lit = _lit_name(name)
    if not lit:
        return None
    spec = LIT[lit]
    text = built_in(spec.text)
    if text.encoder.post_norm:
        vocab = Placeholder(text.vocab_size, start=(101,), end=(102,))  # BERT's [CLS] and [SEP]
    else:
        vocab = Placeholder(text.vocab_size, end=(1,))
    return Bundle(spec, {}, big_vision.preprocessing(spec.image), big_vision.tokenizer(text, vocab))


def outline_image_tower(name: str) -> ImageTower | None:
    """Returns a published tower without its weights, from its name alone. Any other name gives None."""
    spec: ImageSpec
    model = outline_model(name)
    if model:
        return model.image
    if not _PUBLIC.fullmatch(name):
        return None
    if match := re.search(r"/augreg/(Ti|S|B|L)_(\d+)-.*?(?:-res_(\d+))?\.npz", name):
        spec = _vit(f"{match[1]}/{match[2]}", int(match[3] or 224))
    elif match := re.search(r"/BiT-[SM]-R(50|101|152)x(\d)", name):
        spec = dataclasses.replace(sizes.bit(int(match[1]), int(match[2])), kernel_epsilon=1e-10)
    elif match := re.search(r"/Mixer-([BL])_(\d+)\.npz", name):
        spec = sizes.mixer(match[1], int(match[2]), 224)
    else:
        return None
    return ImageTower(spec, {}, big_vision.preprocessing(spec))


def _lit_name(name: str) -> str | None:
    """Returns the released model that `name` stands for. A file or folder of that name comes first."""
    if public := _PUBLIC.fullmatch(name):
        name = public[1].removeprefix("vit_models/lit/").removesuffix(".npz")
    elif Path(name).exists():
        return None
    return next((lit for lit in LIT if lit.lower() == name.lower()), None)


def _fetch(key: str) -> Path:
    """Fetches over plain HTTPS, without credentials. Published files never change, so a cached one will do."""
    path = files.cache_folder("published") / key
    url = f"{STORAGE}/{key}"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=60) as response, files.atomic_write(path) as file:
            with progress.bar(f"Fetching {path.name}", response.length or 0, "bytes") as bar:
                while chunk := response.read(1 << 20):
                    bar.update(file.write(chunk))
            if response.length:
                raise OSError(f"the connection ended {response.length:,} bytes early")
    except StorageError:  # a full cache, which says so itself
        raise
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"{url} could not be fetched: {error}. You can also download it to {path}.") from None
    return path
