"""The names that the package offers."""

from dataprovider.comm.driver import Channel, CommDriver
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ConfigError, DataError, DataProviderError, ServiceError, WorkerError
from dataprovider.generator.batch import Batch
from dataprovider.handle import GeneratorHandle
from dataprovider.provider import DataProvider
from dataprovider.samplers import GroupSampler, LengthSampler, WeightedSampler
from dataprovider.samples.field import Field
from dataprovider.samples.part import FieldInfo, Part
from dataprovider.service import connect
from dataprovider.sources.arrays import ArraySource
from dataprovider.sources.dataset import DatasetSource
from dataprovider.sources.format_source import FormatSource
from dataprovider.sources.hdf5 import H5Source
from dataprovider.sources.source import Source
from dataprovider.sources.store.store import SampleStore
from dataprovider.sources.text.source import TextSource
from dataprovider.sources.zarr import ZarrSource
from dataprovider.version import __version__
from dataprovider.writing.writer import H5Writer

__all__ = [
    "ArraySource",
    "Batch",
    "Channel",
    "CommDriver",
    "ConfigError",
    "DataError",
    "DataProvider",
    "DataProviderError",
    "DatasetSource",
    "Field",
    "FieldInfo",
    "FormatSource",
    "GeneratorHandle",
    "GroupSampler",
    "H5Source",
    "H5Writer",
    "LengthSampler",
    "Part",
    "SampleStore",
    "ServiceError",
    "Source",
    "Statistics",
    "TextSource",
    "WeightedSampler",
    "WorkerError",
    "ZarrSource",
    "__version__",
    "connect",
]
