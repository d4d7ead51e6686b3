"""A job's held calls, from when the listener receives one until it is answered.

Before Linux 5.19, a signal interrupts even a call that has been received. So there a caller that
must wait, or whose call we carry out, is *kept*: it is traced, and a signal only stops it.
"""

import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from staging import linux, processes
from staging.calls import pausing, registers, seccomp, signals
from staging.calls.interruptions import Interruptions
from staging.calls.job import Job
from staging.calls.numbers import CALLS, Kind
from staging.calls.seccomp import Notice
from staging.calls.tracer import Tracer
from staging.descriptors import opened
from staging.errors import StagingError


class HeldCalls:
    """The call that is being answered and those that wait, with the threads that made them."""

    def __init__(self, job: Job, flags: int) -> None:
        self._job = job
        self._must_keep = registers.IS_POSSIBLE and seccomp.can_be_interrupted(flags)
        self._timers, self._interruptions = signals.Timers(), Interruptions(job)
        self.tracer = Tracer(self._interruptions.undo)
        self.filters: set[int] = set()
        self.current: tuple[int, Notice] | None = None
        """The call that we have yet to answer, and its filter."""
        self.queue: list[tuple[int, Notice]] = []
        """The calls that came while we waited for the `Stage`."""
        self.queued = 0
        """How many times we have looked for one."""
        self._is_paused = self._is_kept = False
        self._prepared: dict[int, Notice] = {}
        """By thread, the kept calls that are about to be made again."""

    def begin(self, calls: int, notice: Notice) -> bool:
        """Returns False if we have already done what this call needs."""
        self.current = calls, notice
        is_new = self._prepared.pop(notice.thread, None) != notice._replace(id=0)
        self._is_kept = is_new and self._must_keep and self.tracer.traces(notice.thread)
        return is_new

    def answer(self, result: int | None) -> None:
        """Lets the call continue, unless we have carried it out."""
        if self.current and not self._is_kept:
            if seccomp.answer(*self.current, result):
                self._interruptions.note_continuing(self.current[1])
        elif self.current:
            notice = self.current[1]
            if result is None:
                self._prepared[notice.thread] = notice._replace(id=0)
            with suppress(OSError):
                self.tracer.stop(notice.thread, result)  # which ends its wait for our answer
        self.current, was_kept, self._is_kept = None, self._is_kept, False
        if was_kept:
            self.tracer.resume_stopped()

    def keep_caller(self) -> None:
        """Raises an error if the call has already been interrupted. We then get it again."""
        if self._must_keep and self.current and not self._is_kept:
            thread = self.current[1].thread
            self._is_kept = self._job.is_users(thread) and self.tracer.attach(thread)
            if not seccomp.is_waiting(*self.current):
                if self._is_kept:
                    self.tracer.stop(thread)  # or it would stay traced
                self._is_kept = False
                raise StagingError("the caller has gone")

    def load_program(self) -> None:
        """Lets an execve go on, and keeps the new program from its first step until `answer`.

        After vfork, the caller's parent can be neither paused nor given other files until then.
        """
        assert self.current
        pid = processes.process_of(thread := self.current[1].thread)  # its id after the call
        if not (registers.IS_POSSIBLE and self.tracer.attach(thread)):
            return
        if not seccomp.answer(*self.current, None):
            self.tracer.stop(thread)  # or it would stay traced
            raise StagingError("the caller has gone")
        self.current, self._is_kept = None, True
        self.tracer.wait_until_one_stops(thread, pid)

    def receive_until_ready(
        self, answer_at_once: Callable[[int, Notice], bool], descriptor: int
    ) -> None:
        """Queues calls meanwhile. A signal would fail a call that we have not received."""
        poll, may_resume = select.poll(), not (self._is_paused or self._is_kept)
        for one in (descriptor, *self.filters, *[self.tracer.events] * may_resume):
            poll.register(one, select.POLLIN)
        while descriptor not in (ready := dict(poll.poll())):
            for calls, events in ready.items():
                self.queued += 1
                if calls == self.tracer.events:
                    self.tracer.resume_stopped()
                elif not events & select.POLLIN:
                    poll.unregister(calls)
                elif (notice := seccomp.receive(calls)) and not answer_at_once(calls, notice):
                    self.queue.append((calls, notice))
                    with suppress(OSError):
                        if self._must_keep and self._job.is_users(notice.thread):
                            self.tracer.attach(notice.thread)

    def while_paused(self, caller: int, work: Callable[[], bool]) -> bool:
        """Does the work with all threads stopped but `caller`. False if either fails."""
        self._is_paused = True
        try:
            self.keep_caller()
            pausing.stop_all(self.tracer, self._job.pausable, caller, self._give_back)
            return work()
        except (OSError, StagingError):
            return False
        finally:
            self._is_paused = False
            if not self._is_kept:
                self.tracer.resume_stopped()

    def _give_back(self, stopping: set[int]) -> None:
        """A thread cannot stop in a queued call. So it makes the call again when it resumes."""
        for call in [call for call in self.queue if call[1].thread in stopping]:
            self.queue.remove(call)
            seccomp.have_repeated(*call)

    def guard_against_signals(self, calls: int, notice: Notice) -> None:
        """For a call that sets a timer, or a handler for SIGCHLD."""
        thread, action = notice.thread, notice.arguments[1]
        if CALLS[notice.number].kind is Kind.SET_TIMER:
            is_at_risk = self._timers.keeps_firing(notice)
        elif not (action and (restarting := signals.restarting_version(thread, action))):
            is_at_risk = False
        elif not (is_at_risk := not signals.may_restart_after_a_child(thread)):
            self.write_to_caller(calls, notice, action, restarting)
        if is_at_risk and registers.IS_POSSIBLE:
            self._check_caller(calls, notice)
            self.tracer.follow(thread)

    def make_way_for_a_debugger(self, calls: int, notice: Notice) -> None:
        """For a call of ptrace, as by gdb or a leak checker. A thread can have only one tracer."""
        request, thread = notice.arguments[0], notice.arguments[1] & 0xFFFFFFFF
        if request == seccomp.TRACE_ME:
            if self.tracer.release(notice.thread):
                seccomp.have_repeated(calls, notice)
            return
        thread = processes.thread_known_to(notice.thread, thread) or 0
        if thread and not (self._is_paused or self._is_kept) and self.tracer.release(thread):
            self._give_back({thread})
            self.tracer.wait_until_released(thread)

    @contextmanager
    def callers_file(self, descriptor: int) -> Iterator[int]:
        assert self.current
        with linux.descriptor_of(processes.process_of(self.current[1].thread), descriptor) as file:
            self._check_caller(*self.current)
            yield file

    def write_to_caller(self, calls: int, notice: Notice, address: int, data: bytes) -> None:
        with opened(f"/proc/{notice.thread}/mem", os.O_WRONLY) as memory:
            self._check_caller(calls, notice)
            if os.pwrite(memory, data, address) != len(data):
                raise StagingError("the caller's buffer is too short")

    def _check_caller(self, calls: int, notice: Notice) -> None:
        """While its call is held, its id cannot have passed to another user's process."""
        is_kept = self._is_kept and self.current == (calls, notice)
        if not (
            self._job.is_users(notice.thread) and (is_kept or seccomp.is_waiting(calls, notice))
        ):
            raise StagingError("the caller has gone")
