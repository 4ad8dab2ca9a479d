"""CLIP_benchmark's class names and templates, read as data. Its code, which needs PyTorch, is never run."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.evaluation import prompts
from lit_jax.evaluation.benchmarks.catalogue import IMAGENET

INSTALL = "pip install --no-deps clip-benchmark==1.6.2"


def installed(package: str) -> Path | None:
    """A package's folder, without importing it."""
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


class Published:
    def __init__(self, folder: str | None, language: str) -> None:
        self._folder, self.asked = folder, language.lower().replace("_", "-")
        self.language = self.asked.removeprefix("babel-")

    @functools.cached_property
    def folder(self) -> Path:
        root = files.path(self._folder) if self._folder else installed("clip_benchmark")
        if root is None:
            raise InputError(
                f"Named tasks take their class names and templates from CLIP_benchmark. Run `{INSTALL}`, which brings "
                "no PyTorch, or name a copy of its clip_benchmark/datasets folder with --config.eval.prompts."
            )
        for folder in (root, root / "datasets", root / "clip_benchmark/datasets"):
            if (folder / "en_classnames.json").exists():
                return folder
        raise InputError(f"{root} has no en_classnames.json. eval.prompts is CLIP_benchmark's clip_benchmark/datasets.")

    @property
    def is_english(self) -> bool:
        return self.asked == "en"

    @property
    def is_babel(self) -> bool:
        """Babel-ImageNet serves the languages that have no files of their own."""
        return self.asked != self.language or not (self.folder / f"{self.language}_classnames.json").exists()

    @property
    def origin(self) -> str:
        return f"CLIP_benchmark, {self.language}" + (" (Babel-ImageNet)" if self.is_babel else "")

    def names(self, key: str) -> dict[int, str]:
        """By class number. Babel-ImageNet has only some of the classes."""
        if not self.is_babel:
            return dict(enumerate(self._entry(f"{self.language}_classnames.json", key)))
        languages = self._read("babel_imagenet.json")
        if self.language.upper() not in languages:
            own = {path.name.partition("_")[0] for path in self.folder.glob("*_classnames.json")}
            known = ", ".join(sorted(own | set(map(str.lower, languages))))
            raise InputError(f"There are no published class names in {self.language!r}. The languages are: {known}.")
        if key != IMAGENET:
            raise self.untranslated(key)
        return dict(zip(*languages[self.language.upper()], strict=True))

    def english_names(self, key: str) -> list[str]:
        return self._entry("en_classnames.json", key)

    def templates(self, key: str) -> list[str]:
        if self.is_babel:  # a few of its languages have no templates, and go by the bare name
            file, entry = "nllb_dist13b_prompts.json", self.language.upper()
            return prompts.as_templates(self._read(file).get(entry, ["{}"]), self.folder / file)
        file = f"{self.language}_zeroshot_classification_templates.json"
        return prompts.as_templates(self._entry(file, key), self.folder / file)

    def wordnet_ids(self, subset: str | None = None) -> list[str]:
        """Of ImageNet's classes in order, or of those in ImageNet-A, -R or -O."""
        name = f"imagenet_{subset}_wnids" if subset else "all_imagenet_wordnet_ids"
        text = "\n".join(prompts.read_lines(self.folder / "builder.py"))
        if not (listed := re.search(rf"^{name} = [\[{{]([^\]}}]*)", text, re.MULTILINE)):
            raise InputError(f"{self.folder / 'builder.py'} has no list {name}. Use the files of `{INSTALL}`.")
        return sorted(re.findall(r"n\d{8}", listed[1]))

    def untranslated(self, task: str) -> InputError:
        return InputError(
            f"There are no published prompts for {task} in {self.language!r}: only ImageNet's classes are translated. "
            "Give your own with --config.data.zero_shot, --config.eval.class_names and --config.eval.templates."
        )

    def _entry(self, file: str, key: str) -> list[str]:
        if key not in (entries := self._read(file)):
            raise InputError(f"{self.folder / file} has no {key}.") if self.is_english else self.untranslated(key)
        return entries[key]

    def _read(self, file: str) -> dict[str, Any]:
        return files.read_json(self.folder / file)
