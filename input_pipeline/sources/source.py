"""A source that has been found but not read. The kinds of source differ in where their images are."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa

from input_pipeline.pairs import ImageSet, Pairs
from input_pipeline.sources import splits
from input_pipeline.sources.columns import Header
from input_pipeline.sources.options import Options

Places = np.ndarray  # of `batch.PLACE`


@dataclasses.dataclass(kw_only=True)
class Source(abc.ABC):
    """What `to_pairs` asks of a source.

    `TableSource` names image files, `FolderSource` is a folder of them, `ShardSource` holds the images itself,
    `EmbeddingSource` has embeddings in their place, and `MemorySource` is data in Python.

    Attributes:
        name: What messages call it.
        options: How to read its rows. Files of other splits than the wanted one have been left out already.
        unseen: As in `Pairs.unseen`. Reading the rows may add to it.
        split_of_files: The one split that the names of all its files show, if they do.
        unit: What messages call the thing that a row's number counts. Empty where the image's name says enough.
    """

    name: str
    options: Options
    unseen: list[str] = dataclasses.field(default_factory=list)
    split_of_files: str = ""
    unit: str = ""

    has_places: ClassVar[bool] = False  # its rows say where in it each image lies

    @abc.abstractmethod
    def headers(self) -> list[Header]:
        """Lists what its columns may be called, likeliest first. Only a CSV file leaves more than one possibility."""

    @abc.abstractmethod
    def rows(self) -> Iterator[pa.Table]:
        """Yields the rows of `options.lane`, in `rows.SCHEMA` or, if it `has_places`, in `rows.WITH_PLACES`."""

    @abc.abstractmethod
    def image_keys(self, names: pa.Array, places: Places) -> pa.Array:
        """Gives each row a key, which is equal for rows of the same image."""

    @abc.abstractmethod
    def images(self, names: pa.Array, places: Places) -> ImageSet:
        """Makes the set of these distinct images."""

    def splits_of_images(self, names: pa.Array) -> pa.Array | None:
        """Tells each image's split by its name, or returns None if the names show none."""
        return splits.of_listed_paths(self.name, names, self.options)

    def locate(self, pairs: Pairs) -> Pairs:
        """Finds the image files of the chosen pairs. This comes last, since their folder can depend on the split."""
        return pairs

    def is_large(self) -> bool:
        """True if it is worth reading one lane at a time."""
        return False

    def tokenizes_in_graph(self) -> bool:
        """As in `Pairs.in_graph`."""
        return False

    def with_options(self, **changes: object) -> "Source":
        options = dataclasses.replace(self.options, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(self, options=options, unseen=list(self.unseen))
