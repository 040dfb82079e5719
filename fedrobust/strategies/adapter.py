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
from fedrobust.federation.messages import Replies, Request, SecureSum
from fedrobust.transport import protocol


class CoordinatorStrategy(Strategy):
    """Each round is a `train` message. After the `last_round`, or after each, an `evaluate` sets the threshold."""

    empties_replies = False  # once they are decoded, or Flower's loop would hold a second copy of every bank

    def __init__(self, coordinator: Coordinator, sites: Mapping[int, int], last_round: int | None) -> None:
        self.coordinator, self._last_round = coordinator, last_round
        self._sites, self._nodes = dict(sites), {site: node for node, site in sites.items()}
        coordinator.admit(self._nodes)

    def summary(self) -> None:
        log.debug("%s, combined as in %s", self.coordinator.config.detector, self.coordinator.config.aggregation)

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
        figures: Any = self.coordinator.combine(
            server_round, self._receive(self.coordinator.ask(server_round), replies)
        )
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
        """`arrays` is the last round's model, already packed; in round 1 it is whatever the caller started with."""
        messages = []
        for site, request in requests.items():
            content = RecordDict({protocol.CONFIG: protocol.write_request(request, config)})
            content[protocol.ARRAYS] = arrays if request.model or request.round == 1 else ArrayRecord()
            messages.append(Message(content, self._nodes[site], kind))
        return messages

    def _receive(self, requests: dict[int, Request], replies: Iterable[Message]) -> Replies:
        if not (request := next(iter(requests.values()), None)):
            return {}
        expected = request.statistic, bool(self.coordinator.guarantee), self.coordinator.most_values(request)
        by_site = {self._sites.get(reply.metadata.src_node_id): reply for reply in replies}
        updates = {}
        for site in (site for site in requests if site in by_site):
            updates[site] = protocol.read_update(reply := by_site[site], *expected)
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
        guarantee, request, self._sum = self.coordinator.guarantee, next(iter(requests.values()), None), {}
        assert guarantee
        if not request:
            return []
        nodes, timeout = [self._nodes[site] for site in requests], self.coordinator.config.federated.round_timeout
        asked, terms = protocol.write_request(request, config), guarantee.secure_sum
        attempts = range(self.coordinator.attempts_at_a_sum if len(nodes) >= guarantee.quorum else 0)
        found = next(filter(None, (secagg.add_up(grid, nodes, arrays, asked, terms, timeout) for _ in attempts)), None)
        if not found:
            raise FedRobustError(
                f"the secure sum of round {request.round} was abandoned, and nothing of it revealed: more sites failed "
                f"or refused than the {guarantee.dropouts} of differential_privacy.dropouts. Their logs say why "
                "(in a simulation, with --verbose)"
            )
        self._sum = SecureSum(found[0], [self._sites[node] for node in found[1]])
        return []

    def _receive(self, requests: dict[int, Request], replies: Iterable[Message]) -> Replies:
        return self._sum
