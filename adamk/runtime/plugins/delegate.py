"""The binding layer: an artifact's kernels on an engine's weights and KV pool, and the choice of path for a step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from logging import ERROR, INFO, WARNING
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.kernel import KernelInfo
from adamk.errors import AdamkError, CheckError, InputError
from adamk.graph.default_type import in_float32
from adamk.registry import obtain
from adamk.runtime.device.helper_kernels import load_helpers
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.model import load_own_copies
from adamk.runtime.plugins.comparison import Comparison, Network, Trial, run_trial
from adamk.runtime.plugins.copies import (
    CHECKED_EACH_STEP,
    WOULD_GO_STALE,
    KernelPair,
    Originals,
    StepKernel,
    copies_for,
)
from adamk.runtime.plugins.counters import Share, StepCounters
from adamk.runtime.plugins.fit import Host, as_the_engine_has_it, check_host, check_pool, not_read, weight_views
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.reporting import Reporter, log, show_log, watch
from adamk.runtime.plugins.routers import Recorder
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.states import HostedStates
from adamk.runtime.runner import bind_kernel
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.lossless import Copies, packed_copies
from adamk.runtime.weights.watch import Watch


class Delegate:
    """One for each model of an engine. An adapter calls `start` and `settle`, and then for each step:

        with delegate.reading_weights():
            if delegate.accepts(rows, pool, trial, chains):
                return delegate.decode(step)
            delegate.count_engine_step()
            return the_engines_own_forward()

    A replayed graph skips that, so the adapter also calls `before_step`.
    With `chains`, a sequence may have several rows, as a draft or a short prompt has.
    What is asked during a CUDA graph's capture holds for its replays. After `decline`, nothing is accepted.
    """

    def __init__(self, engine: str, settings: Settings, quiet: bool = False) -> None:
        """Raises if the artifact cannot be opened: that is the operator's mistake, not a limit of the plugin."""
        if not quiet:
            show_log()
        self.engine = engine
        self.settings = settings
        self.artifact = obtain(settings.artifact)
        self.declined: str | None = None
        self.comparisons: list[Comparison] = []
        self.weights: Mapping[str, Tensor] = {}
        self.own: Mapping[str, Tensor] = {}
        """Those of the weights that are not the engine's."""
        self.copies: Copies = {}
        """What the kernels read in place of the losslessly packed matrices."""
        self._packed_from = Watch({})
        self._originals: Originals | None = None
        self._settled = self._serving = False
        self._unpacked: Network | None = None
        self._recorder: Recorder | None = None
        self._batch_sizes = [info.batch for info in self.artifact.batch_kernels]
        # A hybrid's chain needs a second copy of the state, and an engine has only one. Over latents, an engine takes
        # prompts by another method, with which no chain could be compared.
        self._takes_chains = not (self.artifact.graph.recurrences or self.artifact.graph.caches_latents)
        self.chain_sizes = self._chain_sizes()
        """Ascending."""
        self.states: HostedStates | None = None
        """For a hybrid's steps."""
        self._counters: StepCounters | None = None
        self._pool: Pool | None = None
        self._kernels: dict[int, StepKernel] = {}
        self._retired: list[StepKernel] = []  # A captured graph may still launch them. They hold no pool.
        self._proven: set[tuple[int, bool]] = set()  # The sizes that matched the engine on this pool, with `chains`.
        self._reporter = Reporter(settings.report)

    @classmethod
    def from_environment(cls, engine: str) -> "Delegate | None":
        """None unless the operator has named an artifact."""
        settings = Settings.from_environment()
        return cls(engine, settings) if settings else None

    @property
    def captures_chains(self) -> bool:
        """Whether a CUDA graph may hold a step with chains. A chain kernel could not be taken out of one again."""
        return bool(self.chain_sizes) and self.artifact.record.chain_kernel is None

    def start(self, host: Host, parameters: Mapping[str, Tensor], own: Mapping[str, Tensor] | None = None) -> None:
        """Checks the engine against the artifact, and takes views of its parameters. Call again if they move.

        `own` are tensors to use in place of the engine's. Without them, those that `own_copies` names are loaded from
        the checkpoint, once.
        """
        if self.declined:
            return
        self._pool, self._recorder = None, host.recorder
        with self.declining(), in_float32():
            check_host(self.artifact, host)
            if own is not None:
                self.own = own
            elif not self.own:
                copies = load_own_copies(self.artifact, self.settings.weights, host.device)
                # Only on a CPU can the engine's type differ from the artifact's.
                built = torch_dtype(self.artifact.graph.dtype)
                self.own = {name: it.to(host.dtype) if it.dtype == built else it for name, it in copies.items()}
            self.weights = weight_views(self.artifact.graph, parameters, self.own)
            self._unpacked = as_the_engine_has_it(self.artifact.graph, self.weights, parameters)
            if self._counters is None:
                self._make_copies(host)
                if self.artifact.graph.recurrences:
                    with torch.inference_mode(False):
                        self.states = HostedStates(self.artifact.graph, max(self._batch_sizes), host.device)
                self._counters = StepCounters(host.device, load_helpers(self.artifact, host.device))
                watch(self._attend)
            else:
                self._follow_restart()
            self._write_report()

    def settle(self, parameters: Mapping[str, Tensor]) -> None:
        """Loading is over. A later write ends the use of packed copies, and one that `own` misses stops the engine."""
        if self.own and not self._settled:
            self._originals = Originals(not_read(self.artifact.graph, parameters, self.own))
        self._settled = True

    def before_step(self) -> None:
        """Call before each step for real requests, outside any graph. No copy that is stale is read after it."""
        self._follow_weights()
        self._serving = True

    @contextmanager
    def reading_weights(self) -> Iterator[None]:
        """Around the model's own code, whose kernels take the weights' addresses and do not write."""
        if self._counters and not capturing(self._counters.device):
            self._follow_weights()
        try:
            yield
        finally:
            self.weights_were_read()

    def weights_were_read(self) -> None:
        """Call at once after the model's own code has run outside `reading_weights`."""
        self._packed_from.renew()
        if self._originals:
            self._originals.watch.renew()

    def decline(self, reason: str) -> None:
        """Leaves every later step to the engine, but for the graphs captured so far, whose sizes matched it."""
        if self.declined is None:
            self.declined = reason
            if not self._kernels:  # The engine has yet to size its pool, and can use the memory.
                self.weights, self.own, self.copies, self._unpacked = {}, {}, {}, None
                self._packed_from, self._originals = Watch({}), None
            log.warning("The megakernel is not in use, and %s runs its own steps. %s", self.engine, reason)
            self._write_report()
        self._stop_if_strict()

    def _stop_if_strict(self) -> None:
        if self.declined and self.settings.strict:
            raise CheckError(f"The megakernel cannot take over from {self.engine}. {self.declined}")

    @contextmanager
    def declining(self) -> Iterator[None]:
        """Declines on an AdamkError, with its message as the reason."""
        try:
            yield
        except AdamkError as error:
            self.decline(str(error))

    def compiled(self, rows: int, chains: bool = False) -> bool:
        """Whether `accepts` can say yes to this many rows. It costs nothing."""
        if self._counters is None or self.declined is not None or not self._size(rows, chains):
            return False
        return not chains or self.captures_chains or not capturing(self._counters.device)

    def narrow(self, pool: Pool) -> None:
        """If the bound pool has only lost its end, its kernels stay: they never knew how many pages there are.

        Only an adapter can tell that from a new pool at the same address.
        """
        if self._pool and pool != self._pool and self._pool.starts_with(pool):
            self._pool = pool

    def accepts(self, rows: int, pool: Pool, trial: Callable[[], Trial], chains: bool = False) -> bool:
        """Whether a batch goes to `decode`.

        A new pool is bound, and each kernel is first compared with the engine on it, by a `trial` that suits it.
        The trial's pages are filled for the comparison and then put back, so they may be in use or hold anything.
        Neither can happen during a capture, so an engine must warm a batch size up before it captures it.
        """
        if not self.compiled(rows, chains):
            return False
        size = self._size(rows, chains)
        if pool == self._pool and (size, chains) in self._proven:
            return True
        if capturing(pool.device):
            reason = f"{self.engine} keeps batches of {rows}: it captured them with no warm-up."
            if self.settings.strict:
                self.decline(reason)
            self._reporter.once(WARNING, reason)
            return False
        with self.declining(), torch.inference_mode():
            if pool != self._pool:
                self._bind(pool)
            if self._compare(trial(), size, seeded=True):
                self._proven.add((size, chains))
                self._announce()
        return self.declined is None and (size, chains) in self._proven

    def decode(self, step: Step, engine: Callable[[], Tensor] | None = None) -> Tensor:
        """Queues an accepted step. Gives float32 `[rows, vocabulary]` logits, which the size's next step overwrites.

        A failed step stops the engine before it samples: on a GPU by an assertion on the device. A row with any logit
        that is not finite gets NaN for all, which no grammar's mask can then hide, and its adapter fails its request.
        `engine` is as in a `Trial`, and runs only if the settings ask to compare every step.
        """
        assert self._counters is not None
        self.check()
        size = self._size(step.rows, step.tree is not None)
        kernel = self._kernels[size]
        logits = kernel.logits[: step.rows]
        with torch.inference_mode():
            if self.settings.compare and engine and not capturing(step.tokens.device):
                with self.declining():
                    self._compare(Trial(step, engine), size, seeded=False)
            step.launch(kernel)
            self._counters.count_kernel_step(kernel.fault)
            logits.masked_fill_(kernel.next_tokens[: step.rows, None] < 0, torch.nan)
        self.check()
        return logits

    def kernel(self, rows: int) -> StepKernel:
        """The one that `decode` launches."""
        return self._kernels[rows]

    def count_engine_step(self) -> None:
        self._stop_if_strict()  # An engine may catch what `decline` raised, and go on.
        if self._counters is not None:
            self._counters.count_engine_step()

    def check(self) -> None:
        """Raises if a step is known to have failed. It does not wait for the device."""
        if failure := self._failure():
            self._tell_failure(failure)
            raise CheckError(failure)

    @property
    def share(self) -> Share:
        return self._counters.share if self._counters else Share(0, 0)

    def report(self) -> dict[str, Any]:
        comparisons = [
            {key: value if isfinite(value) else None for key, value in asdict(comparison).items()}
            for comparison in self.comparisons
        ]
        proven = [] if self.declined else sorted(self._proven)
        return {
            "engine": self.engine,
            "artifact": self.artifact.digest,
            "batch_sizes": [size for size, chains in proven if not chains],
            "chain_sizes": [size for size, chains in proven if chains and size in self.chain_sizes],
            "packed_bytes": self._packed_bytes,
            "declined": self.declined,
            "failure": self._failure(),
            **asdict(self.share),
            "comparisons": comparisons,
        }

    @property
    def _packed_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies.values())

    def _make_copies(self, host: Host) -> None:
        copies = copies_for(self.artifact, host, self.weights)
        if isinstance(copies, str):
            self._reporter.once(WARNING, copies)
            self._drop_copies()
        else:
            self._keep(copies)

    def _keep(self, copies: Copies) -> None:
        self.copies = copies
        self._packed_from = Watch({name: self.weights[name] for name in copies if name not in self.own})

    def _follow_restart(self) -> None:
        before = self._packed_from
        moved = [name for name, view in before.tensors.items() if not view.is_set_to(self.weights[name])]
        if not self._settled:
            stale = {*moved, *before.touched()}
            self.copies = {name: copy for name, copy in self.copies.items() if name not in stale}
            self._keep(packed_copies(self.artifact.kernels, self.weights, self.copies) if stale else self.copies)
        elif moved:
            self._leave_copies()

    def _follow_weights(self) -> None:
        if self._packed_from.touched():
            self._leave_copies()
        if self._originals:
            self._originals.check(self.engine, self._serving)
            if self._originals.exposed:
                self._reporter.once(WARNING, CHECKED_EACH_STEP)

    def _leave_copies(self) -> None:
        """For good: packing again would not do, since whoever has the weights' address can now write unseen."""
        device = next(iter(self.weights.values())).device
        wait = partial(torch.get_device_module(device).synchronize, device)  # Steps may run on another stream.
        wait()
        with torch.inference_mode():
            for kernel in (*self._retired, *self._kernels.values()):
                if isinstance(kernel, KernelPair):
                    kernel.leave_copies()
        wait()
        self._drop_copies()
        self._reporter.once(WARNING, WOULD_GO_STALE)
        self._write_report()

    def _drop_copies(self) -> None:
        """A chain kernel that reads them has no plain twin, so it goes too."""
        self.artifact, self.copies, self._packed_from = self.artifact.without_copies(), {}, Watch({})
        self.chain_sizes = self._chain_sizes()

    def _chain_sizes(self) -> list[int]:
        return [info.batch for info in self.artifact.engine_kernels if info.takes_trees and self._takes_chains]

    def _size(self, rows: int, chains: bool) -> int:
        """Of the kernel for such a step, or 0."""
        if chains:
            return next((size for size in self.chain_sizes if size >= rows), 0)
        return rows if rows in self._batch_sizes else 0

    def _bind(self, pool: Pool) -> None:
        self._pool, self._proven = None, set()
        check_pool(self.artifact, pool, self.weights)
        self._retired += self._kernels.values()
        with torch.inference_mode(False):  # The logits go to callers in either mode.
            if pool.keys:
                cache = PagedCache.over(*pool.views())
            else:
                cache = PagedCache(self.artifact.graph, pool.shape[0], pool.page_tokens, pool.device, seats=0)
            cache.recurrent = self.states
            self._kernels = {
                info.batch: self._bound(info, cache)
                for info in self.artifact.engine_kernels
                if info.batch in self._batch_sizes or info.batch in self.chain_sizes
            }
        self._pool = pool

    def _bound(self, info: KernelInfo, cache: PagedCache) -> StepKernel:
        kernel = bind_kernel(self.artifact, info, self.weights, cache, copies=self.copies)
        if info is self.artifact.record.chain_kernel or self._packed_from.tensors.keys().isdisjoint(info.packed):
            return kernel
        plain = next(it for it in self.artifact.record.plain_kernels if it.batch == info.batch)
        return KernelPair(kernel, bind_kernel(self.artifact, plain, self.weights, cache, copies={}))

    def _compare(self, trial: Trial, size: int, seeded: bool) -> bool:
        """False where the step has no row to compare. Raises on a mismatch."""
        assert self._pool is not None
        step = trial.step
        if (longest := int(step.lengths.max())) > self.artifact.max_context:
            raise InputError(f"A row has {longest:,} tokens, and the artifact's context {self.artifact.max_context:,}.")
        ours = self.artifact.graph, self.weights
        comparison = run_trial(trial, self._kernels[size], self._pool, ours, self._unpacked, seeded, self._recorder)
        if comparison is None:
            return False
        self.comparisons.append(comparison)
        self._write_report()
        if faults := comparison.faults:
            raise CheckError(
                f"A step of batch {step.rows} does not match the engine's own: {', '.join(faults)}. Up to "
                f"{comparison.allowed:.2g} is allowed. Was the artifact built for this model, and is this version of "
                f"{self.engine} supported?"
            )
        return True

    def _announce(self) -> None:
        assert self._pool is not None
        on_gpu = self._pool.device.type == "cuda"
        what = "The megakernel" if on_gpu else "On the CPU the megakernel is not in use: in its place, the graph"
        mebibytes = (sum(tensor.nbytes for tensor in self.own.values()) + self._packed_bytes) / 2**20
        copy = f", with copies of its own of {mebibytes:,.0f} MiB" if mebibytes else ""
        chains = f", and any of up to {self.chain_sizes[-1]} tokens" if self.chain_sizes else ""
        self._reporter.once(
            INFO,
            f"{what} of {self.artifact.name} ({self.artifact.digest[:19]}) takes over {self.engine}'s decode-only "
            f"batches of {', '.join(map(str, self._batch_sizes))}{chains}, with up to "
            f"{self.artifact.max_context:,} tokens a row, on the engine's weights and KV pages{copy}.",
        )
        self._write_report()

    def _failure(self) -> str | None:
        if self._counters is None or not (word := self._counters.fault):
            return None
        # The word does not say which batch size it came from, and each numbers its waits by itself.
        return " Or: ".join(dict.fromkeys(kernel.explain(word) for kernel in self._kernels.values()))

    def _attend(self, last: bool) -> None:
        """Runs on another thread."""
        if failure := self._failure():
            self._tell_failure(failure)
        self._reporter.follow(self.share, self.report, last)

    def _tell_failure(self, failure: str) -> None:
        if self._reporter.once(ERROR, f"The engine must stop. {failure}"):
            self._write_report()

    def _write_report(self) -> None:
        self._reporter.write(self.report)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
