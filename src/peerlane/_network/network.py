"""`Network`: a fabric's share in the one node that a process can have."""

from __future__ import annotations

import ctypes
import logging
import math
import numbers
import threading
from typing import TYPE_CHECKING, Any

from peerlane._arrays.hazards import finish_transfers
from peerlane._buffers.context import Context
from peerlane._errors import DeviceError
from peerlane._runtime import process
from peerlane._runtime.component import Component
from peerlane._sharing import hosts

if TYPE_CHECKING:
    from peerlane._network.node import Node

_lock = threading.RLock()
_node: Node | None = None
_users: set[Network] = set()
_was_forked = False  # from a process whose network was on


class Network(Component):
    """A network connects this process to Peerlane's processes on other hosts, through NIXL.

    Turn it on with `Fabric(network="eth0")` or `default_fabric(network="eth0")`, and find it as
    `fabric.network`. A process has one network, which its fabrics share, and which ends when the
    last of them is closed.

    Use it on trusted networks only. NIXL has no authentication, so whoever reaches its port can
    read and write all of the process's memory.

    Args:
        interface: The name of the network interface to listen on, such as `"eth0"`.
        timeout: How many seconds another host may be silent before it counts as lost.
        names: A directory that all hosts see, or a `torch.distributed.Store`, through which hosts
            find each other's named publishers and queues.
        logger: The logger to use instead of `peerlane.network`.

    Raises:
        ValueError: There is no such interface, `names` is not a directory, or the process's network
            is already on with other settings.
        DeviceError: NIXL is not installed, UCX cannot use the interface, or this process was forked
            while its parent's network was on.
    """

    _interface: str
    _timeout: float
    _transport: str
    _context: Context | None = None

    def __init__(
        self,
        interface: str,
        timeout: float = 10.0,
        *,
        names: Any = None,
        logger: logging.Logger | None = None,
    ) -> None:
        global _node
        if not isinstance(interface, str):
            raise TypeError(f"network must be an interface's name, as 'eth0', not {interface!r}")
        if not isinstance(timeout, numbers.Real) or not 0 < float(timeout) < math.inf:
            raise ValueError(f"network_timeout must be a positive number, not {timeout!r}")
        if _was_forked:
            raise DeviceError(
                "UCX cannot run in a child that was forked while the network was on; start it "
                "with spawn or forkserver, or fork first"
            )
        super().__init__(logger, "network")
        with _lock:
            if _node is None:
                from peerlane._network.node import Node  # too slow for `import peerlane`

                _node = hosts.network = Node(interface, float(timeout), self._log)
                process.on(process.AtExit.NETWORK, _close_all)
            elif (interface, timeout) != (_node.interface, _node.timeout):
                raise ValueError(
                    f"a process has one network, and this one has network={_node.interface!r} "
                    f"with network_timeout={_node.timeout:g}; give the same, or close that fabric"
                )
            self._interface, self._timeout = interface, _node.timeout
            self._transport = _node.agent.transport
            _users.add(self)
        try:
            use_names(names)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Network on {self._interface}, over {self._transport}{', closed' * self._closed}>"

    @property
    def interface(self) -> str:
        """The name of the network interface on which this process listens."""
        return self._interface

    @property
    def timeout(self) -> float:
        """The seconds of silence after which another host counts as lost."""
        return self._timeout

    @property
    def transport(self) -> str:
        """The transport in use: `"RDMA"` if UCX has opened an adapter, and otherwise `"TCP"`."""
        return self._transport

    def _release(self) -> None:
        global _node
        with _lock:
            _users.discard(self)
            if _node is not None and not _users:
                _node.close()
                _node = hosts.network = None
            _choose_context()

    def _abandon(self) -> None:
        if _node is not None and _users <= {self}:
            _node.is_in_haste = True


def use_names(where: Any) -> None:
    """Has the network, which must be on, enter and look up names there. None changes nothing."""
    from peerlane._network.names import Names, checked

    with _lock:
        if where is None or _node is None:
            return
        if _node.names is None:
            _node.names = Names(_node, where)
        elif _node.names.where != checked(where):
            raise ValueError(
                f"a process has one network, and this one has names={_node.names.where!r}; give "
                "the same, or close that fabric"
            )


def work_in(network: Network, context: Context) -> None:
    """Has the network's own copies and buffers count in a fabric, if it has none yet."""
    with _lock:
        network._context = context
        _choose_context()


def _choose_context() -> None:
    offered = [user._context for user in _users if user._context]
    if _node is not None and _node.context_user.preferred not in offered:
        _node.context_user.preferred = offered[0] if offered else None


def _close_all() -> None:
    finish_transfers()
    for network in list(_users):
        network.close()


def _forget_in_child() -> None:
    global _lock, _node, _was_forked
    if _node is not None:
        # Its destructor would wait for threads that a child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_node))
        _was_forked = True
    _lock, _node, hosts.network = threading.RLock(), None, None
    _users.clear()


process.on(process.InChild.USERS, _forget_in_child)
