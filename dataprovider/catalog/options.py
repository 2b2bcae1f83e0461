"""The options that the catalog is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dataprovider.plan.layout import ShuffleWindow
from dataprovider.samples.class_names import ClassName
from dataprovider.sources.source import Source


@dataclass(frozen=True, kw_only=True)
class CatalogOptions:
    shuffle: bool | Literal["once"] = True
    shuffle_window: ShuffleWindow = "auto"
    drop_last: bool = False
    class_weights: Mapping[ClassName, float] | Literal["balanced"] | None = None
    class_index_map: Mapping[ClassName, int | None] | None = None
    epoch_size: int | None = None
    wrap_examples: bool = True
    even_batches: bool = True
    make_class_index: bool | None = None
    make_one_hot: bool = False
    make_file_index: bool = False
    cache_size: int | None = None

    @property
    def gives_indices(self) -> bool:
        """Whether `class_index_map` numbers the classes. One that has only None just leaves some out."""
        if self.class_index_map is None:
            return False
        return not self.class_index_map or any(index is not None for index in self.class_index_map.values())

    def shows_indices(self, sources: Sequence[Source]) -> bool:
        """Whether batches have a `class_index` or a `one_hot`."""
        if self.make_class_index is None and any(source.label is not None for source in sources):
            return True
        return bool(self.make_class_index or self.make_one_hot)
