"""Shuffled, class-mixed training batches from HDF5 files, near the speed of the hardware."""

from dataprovider.comm.driver import Channel, CommDriver
from dataprovider.comm.statistics import Statistics
from dataprovider.errors import ConfigError, DataError, DataProviderError, ServiceError, WorkerError
from dataprovider.generator.batch import Batch
from dataprovider.generator.handle import GeneratorHandle
from dataprovider.provider import DataProvider
from dataprovider.service import connect
from dataprovider.sources.hdf5.field import Field
from dataprovider.sources.hdf5.source import H5Source
from dataprovider.sources.source import FieldInfo, Part, Source
from dataprovider.version import __version__

__all__ = [
    "Batch",
    "Channel",
    "CommDriver",
    "ConfigError",
    "DataError",
    "DataProvider",
    "DataProviderError",
    "Field",
    "FieldInfo",
    "GeneratorHandle",
    "H5Source",
    "Part",
    "ServiceError",
    "Source",
    "Statistics",
    "WorkerError",
    "__version__",
    "connect",
]
