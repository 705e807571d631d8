"""A cluster that trains under whichever scheme each request names.

The chief takes the requests and is the parameter server; the other tasks are the workers.
"""

import dataclasses
import functools
import statistics
import time
import timeit
from typing import Any, NoReturn

import tensorflow as tf

from workbench.capture.state import own_variables
from workbench.config.replication import Replication
from workbench.config.schemes import WITH_SERVER, Scheme
from workbench.protocol.job import Job
from workbench.protocol.messages import Turn
from workbench.questions.scale.calls import ClusterReady, StartCluster, TurnRequest, TurnResult
from workbench.questions.scale.record import Costs
from workbench.questions.scale.worker.replica import Replica
from workbench.questions.scale.worker.server import Server, work_for_server
from workbench.worker.setup import Setup
from workbench.worker.strategies import isolation
from workbench.worker.strategies.cluster import start_local
from workbench.worker.strategies.exchanges import Exchange
from workbench.worker.strategies.link import SharedMedium
from workbench.worker.strategies.synchronous import Synchronous
from workbench.worker.validation import Validation, validation_of

_PINGS = 20


@StartCluster.handler
def start_cluster(job: Job[ClusterReady | TurnResult, TurnRequest], call: StartCluster) -> NoReturn:
    medium = SharedMedium()
    cluster = start_local(job, Replication("multi_worker", call.workers), call.workers + 1)
    setup = Setup(job.workload, job.config, 0, cluster)
    task = _ClusterTask(setup, medium, call)
    answer: ClusterReady | TurnResult = ClusterReady(task.costs(), setup.readback)
    while True:
        request = job.pause(answer)
        agreed = task.link.agree(request and dataclasses.asdict(request))
        answer = task.take_turn(TurnRequest(**agreed | {"scheme": Scheme(**agreed["scheme"])}))


class _ClusterTask:
    def __init__(self, setup: Setup, medium: SharedMedium, call: StartCluster) -> None:
        validation = validation_of(setup.workload, setup.arguments)
        setup.apply()
        assert isinstance(setup.strategy, Synchronous)
        self.strategy = setup.strategy
        self.link = setup.strategy.link
        self.model = setup.model
        self.medium = self.link.medium = medium
        self.validation = Validation(validation | {"steps": None}, {}, 0) if validation else None
        self.is_private = not setup.workload.open_cluster
        self.replica = Replica(setup, self.link, call.held)
        self.exact = call.exact
        self.mean_gradient = functools.cache(self._trace_exchange)
        self.round = 0

    def _trace_exchange(self, scheme: Scheme) -> Any:
        exchange = Exchange(self.link, scheme, self.link.everyone[1:], self.exact)
        return tf.function(
            lambda gradients, examples: exchange(gradients) / examples, autograph=False
        )

    def costs(self) -> Costs:
        size = self.replica.split.size
        length = max(size, 250_000)
        small = self._ping(tf.zeros(1))
        large = self._ping(tf.zeros(length))
        return Costs(
            batch_size=self.replica.rows[0],
            gradient_seconds=0,
            update_seconds=0,
            gradient_bytes=4 * size,
            latency=small,
            loopback_speed=4 * length / max(large - small, large / 10),
        )

    def _ping(self, packet: Any) -> float:
        """Return the seconds of one packet between the server and the first worker."""
        if self.link.rank > 1:
            return 1.0  # only the chief's costs are used

        def there_and_back() -> None:
            self.link.broadcast("ping", 1, [0], self.link.broadcast("ping", 0, [1], packet))

        return statistics.median(timeit.repeat(there_and_back, repeat=_PINGS, number=1)) / 2

    def take_turn(self, request: TurnRequest) -> TurnResult:
        """Take part in a turn. Only the chief's result is whole."""
        rank = self.link.rank
        has_server = request.scheme.name in WITH_SERVER
        if request.from_start:
            self.replica.start_over()
            self.round = 0
        rounds = range(self.round, self.round + request.rounds)
        self.round = rounds.stop
        if rank == 0:
            self.medium.set(request.link_mbps, request.multicast)
        self.link.sent.assign([0, 0])
        self._sum([0.0])  # all start together

        wire_start = self._wire_bytes()
        started = time.perf_counter()
        turn = staleness = None
        if has_server and rank == 0:
            server = Server(self.replica, self.link, request, rounds)
            turn = server.run()
            staleness = server.staleness
            # The packets that dismiss the workers are no part of a step.
            wire_start -= self._wire_bytes()
            server.dismiss()
            wire_start += self._wire_bytes()
        elif has_server:
            work_for_server(self.replica, self.link, request)
        elif rank:
            self._train_among_workers(request, rounds)
        seconds = time.perf_counter() - started

        # Each time comes from one task, and the others add 0 to it. The bytes are those of all.
        compute, update = self.replica.take_times()
        times = [seconds, compute] if rank == 1 else [0.0, 0.0]
        updating_rank = 0 if has_server else 1
        times.append(update if rank == updating_rank else 0.0)
        seconds, compute, update, multicast, unicast = self._sum([*times, *self.link.sent.numpy()])
        wire_bytes = (self._wire_bytes() - wire_start) / request.rounds
        # Each worker has the weights of its own last step, and the next scheme needs them equal.
        if has_server:
            self.strategy.share(self.replica.split.trained)
        return TurnResult(
            turn=turn or Turn(sum(map(self.replica.examples, rounds)), seconds),
            rounds=request.rounds,
            compute=compute,
            update=update,
            multicast_bytes=multicast / request.rounds,
            unicast_bytes=unicast / request.rounds,
            wire_bytes=wire_bytes if self.is_private else None,
            staleness=staleness,
            **self._requested_extras(request, has_server),
        )

    def _train_among_workers(self, request: TurnRequest, rounds: range) -> None:
        for round_ in rounds:
            examples = tf.constant(self.replica.examples(round_), tf.float32)
            gradients = self.replica.gradients(request, round_)
            self.replica.update(self.mean_gradient(request.scheme)(gradients, examples))

    def _sum(self, values: list[float]) -> Any:
        own = tf.constant(values, tf.float64)
        return self.link.all_reduce("totals", self.link.everyone, own).numpy().tolist()

    def _wire_bytes(self) -> int:
        """Return the bytes on the private network so far. Another would count others' traffic."""
        return isolation.loopback_bytes() if self.is_private else 0

    def _requested_extras(self, request: TurnRequest, has_server: bool) -> dict[str, Any]:
        """Return the validation's `logs` and the `weights`, where requested.

        The server holds the trained weights if there is one, or else the workers do. The moving
        averages are always the workers'.
        """
        if request.evaluate or request.weights:
            missing = self.replica.split.statistics if has_server else own_variables(self.model)
            self.strategy.share(missing, sender=1)
        extras: dict[str, Any] = {}
        if self.strategy.leads and request.evaluate and self.validation:
            extras["logs"] = self.validation.logs(self.model, 0, None)
        if self.strategy.leads and request.weights:
            extras["weights"] = self.model.get_weights()
        return extras
