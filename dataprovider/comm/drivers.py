"""The comm drivers that have a name."""

from dataprovider.comm.driver import CommDriver
from dataprovider.comm.queue import QueueDriver

NAMES = ("queue", "zmq")


def resolve(driver: str | CommDriver) -> CommDriver:
    if isinstance(driver, CommDriver):
        return driver
    if driver == "queue":
        return QueueDriver()
    from dataprovider.comm.zeromq import ZmqDriver  # only those who use ZeroMQ pay for its import

    return ZmqDriver()
