"""The options that the catalog is built from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from dataprovider.plan.layout import ShuffleWindow
from dataprovider.sources.labels import ClassName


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
