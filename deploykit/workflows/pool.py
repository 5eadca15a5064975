"""The tracker, serve and devices verbs."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

from deploykit.device.addresses import check_key, format_address, listening, parse_address
from deploykit.device.pool.gateway import Gateway
from deploykit.device.pool.listing import Listing
from deploykit.device.pool.protocol import summary
from deploykit.device.pool.tracker import running_tracker
from deploykit.device.selection import DeviceRequest, reached
from deploykit.errors import InputError
from deploykit.support.defaults import TRACKER_PORT
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import profile_for
from deploykit.workflows.options import DeviceOptions
from deploykit.workflows.results.machines import PoolEntry, PoolStatus, Service

_STOP_SECONDS = 5.0


@contextmanager
def tracker(*, port: int = TRACKER_PORT, listen: str | None = None) -> Iterator[Service]:
    """Runs TVM's tracker for the length of the block. Port 0 takes a free one."""
    with running_tracker(port, listen) as address:
        yield Service(format_address(address), address[1])


@contextmanager
def serve(
    *,
    profile: PathLike | None = None,
    port: int | None = None,
    key: str | None = None,
    listen: str | None = None,
    **options: Unpack[DeviceOptions],
) -> Iterator[Service]:
    """Offers a device on a port, or in the pool of `tracker`, for the length of the block."""
    pool = parse_address(text) if (text := options.pop("tracker", None)) else None
    if (pool is None and port is None) or (pool and not key):
        raise InputError("serve needs either --port, or --tracker and --key")
    if key:
        check_key(key)
    request = DeviceRequest(**options)
    if request.traits and request.traits.is_served:
        raise InputError(
            f"{request.device} is served already", "Name an SSH, exec, local or QEMU device."
        )
    target = profile_for(profile, request)
    target.require_own_runtime("serve")
    with ExitStack() as stack:
        listener = stack.enter_context(listening(listen, port or 0))
        if pool:
            summary(pool)
        device = stack.enter_context(reached(target, request, shared=True))
        # Once here, so that a device that cannot work is an error and not a retry.
        with device.open():
            pass
        # Its clients cannot tell what an emulator here leaves unchecked.
        for note in device.notes:
            warnings.warn(note, stacklevel=1)
        address = listener.getsockname()[:2]
        listing = Listing(pool, key or "", address) if pool else None
        gateway = Gateway(device, listener, key or "", listing, is_for_this_user=not listen)
        thread = threading.Thread(target=gateway.run, name="gateway", daemon=True)
        thread.start()
        stack.callback(thread.join, _STOP_SECONDS)
        stack.callback(gateway.stop.set)
        gateway.ready.wait(request.timeout)
        place = f"tracker://{format_address(pool)}" if pool else f"rpc://{format_address(address)}"
        yield Service(format_address(address), address[1], f"{place}/{key}" if key else place)


def devices(*, tracker: str) -> PoolStatus:
    """How many devices of each key are free and busy, and how many clients are queued."""
    found = summary(parse_address(tracker.removeprefix("tracker://")))
    return PoolStatus(tracker, tuple(PoolEntry(s.key, s.free, s.busy, s.queued) for s in found))
