"""A coordinator as a Flower strategy, over plain messages or a secure sum."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedrobust.compat import secagg
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.federation.coordinator import Coordinator
from fedrobust.transport import protocol
from fedrobust.updates.messages import Replies, Request, SecureSum


class CoordinatorStrategy(Strategy):
    """Each round is a `train` message. After the `last_round`, or after each, an `evaluate` sets the threshold."""

    empties_replies = False  # once they are decoded, or Flower's loop would hold a second copy of every bank

    def __init__(
        self, coordinator: Coordinator, sites: Mapping[int, int], last_round: int | None, timeout: float = 0
    ) -> None:
        """`sites` are site numbers by node id. `timeout` is the seconds that a stage of a secure sum may take."""
        self.coordinator = coordinator
        self._last_round = last_round
        self._timeout = timeout
        self._sites = dict(sites)
        self._nodes = {site: node for node, site in sites.items()}
        coordinator.admit(self._nodes)

    def summary(self) -> None:
        log.debug("%s, combined by %s", type(self.coordinator.method).__name__, self.coordinator.aggregator.rule)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._meet(grid.get_node_ids)
        require(self._sites, "no node is connected yet; wait for the nodes before starting the strategy")
        return self._send("train", self.coordinator.ask(server_round), arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        self._meet(lambda: [reply.metadata.src_node_id for reply in replies])
        updates = self._receive(self.coordinator.ask(server_round), replies)
        figures: Any = self.coordinator.combine(server_round, updates)
        return protocol.pack(**self.coordinator.publish().model.dump()), MetricRecord(figures)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._calibrates(server_round):
            return []
        return self._send("evaluate", self.coordinator.ask_scores(), arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        if not self._calibrates(server_round):
            return None
        self.coordinator.calibrate(self._receive(self.coordinator.ask_scores(), replies))
        value = self.coordinator.threshold.value
        return None if value is None else MetricRecord({"threshold": value})

    def _calibrates(self, server_round: int) -> bool:
        return self._last_round in (None, server_round)

    def _meet(self, nodes: Any) -> None:
        """Where no site numbers were given, the first nodes that are seen stand for them."""
        if not self._sites:
            self._sites = self._nodes = {node: node for node in nodes()}
            self.coordinator.admit(self._nodes)

    def _send(
        self, kind: str, requests: dict[int, Request], arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The requests as messages. `arrays` is the last round's model, or in round 1 the caller's own."""
        messages = []
        for site, request in requests.items():
            content = RecordDict({protocol.CONFIG: protocol.write_request(request, config)})
            content[protocol.ARRAYS] = arrays if request.model or request.round == 1 else ArrayRecord()
            messages.append(Message(content, self._nodes[site], kind))
        return messages

    def _receive(self, requests: dict[int, Request], replies: Iterable[Message]) -> Replies:
        if not requests:
            return {}
        request = next(iter(requests.values()))
        is_private = bool(self.coordinator.aggregator.guarantee)
        most_values = self.coordinator.most_values(request)
        by_site = {self._sites.get(reply.metadata.src_node_id): reply for reply in replies}
        updates = {}
        for site in requests.keys() & by_site.keys():
            reply = by_site[site]
            updates[site] = protocol.read_update(reply, request.statistic, is_private, most_values)
            if self.empties_replies and reply.has_content():
                for record in reply.content.array_records.values():
                    record.clear()
        return updates


class SecureSumStrategy(CoordinatorStrategy):
    """SecAgg+ takes four exchanges for each sum. They all happen here, and Flower's loop has nothing to send."""

    _sum: Replies

    def _send(
        self, kind: str, requests: dict[int, Request], arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._sum = {}
        if not requests:
            return []
        guarantee = self.coordinator.aggregator.guarantee
        assert guarantee
        request = next(iter(requests.values()))
        nodes = [self._nodes[site] for site in requests]
        record = protocol.write_request(request, config)
        attempts = self.coordinator.attempts_at_a_sum if len(nodes) >= guarantee.quorum else 0
        for _ in range(attempts):
            added = secagg.add_up(grid, nodes, arrays, record, guarantee.secure_sum, self._timeout)
            if added:
                total, summed_nodes = added
                self._sum = SecureSum(total, [self._sites[node] for node in summed_nodes])
                return []
        raise FedRobustError(
            f"the secure sum of round {request.round} was abandoned, and nothing of it revealed: more sites failed "
            f"or refused than the {guarantee.dropouts} of differential_privacy.dropouts. Their logs say why "
            "(in a simulation, with --verbose)"
        )

    def _receive(self, requests: dict[int, Request], replies: Iterable[Message]) -> Replies:
        return self._sum
