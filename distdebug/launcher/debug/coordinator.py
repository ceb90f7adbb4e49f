"""Who is debugged and by whom: joins an editor or a prompt to each run's links and gate."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Set
from typing import TYPE_CHECKING, Protocol

from distdebug.aio import Tasks
from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.launcher.debug.attach_hints import AttachHints
from distdebug.launcher.debug.editor_port import EditorPort
from distdebug.launcher.debug.holds import Holds
from distdebug.launcher.debug.links import Links
from distdebug.launcher.debug.prompt_host import MakePrompt, PromptHost
from distdebug.launcher.ranks.probes import Probes
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.ranks import EVERY_RANK, name_ranks
from distdebug.model.snapshot import Snapshot
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.mux.client.capabilities import answer_initialize
from distdebug.mux.target.link import RankLink, Refusal

if TYPE_CHECKING:
    from distdebug.mux.session import Session

EDITOR, OWN_PROMPT, OTHER_PROMPT = "editor", "own prompt", "other prompt"
_GREETING_SECONDS = 30.0
_RANKS_START_SECONDS = 30.0


class Controlled(Protocol):
    def terminate(self) -> None: ...

    def restart(self) -> None:
        """Raises UsageError if the job cannot be rerun."""

    async def status(self) -> Json: ...

    def is_ending(self) -> bool:
        """Whether this run is, since the job is over or is to be rerun."""


class DebugCoordinator:
    def __init__(
        self, spec: JobSpec, voice: Reporter, job: Controlled, make_prompt: MakePrompt | None
    ) -> None:
        self._screen = voice.screen
        self._say_once = voice.say_once
        self._job = job
        self._tasks = Tasks()
        self.port = EditorPort(spec, self._greet_editor, voice.say_once)
        self.prompting = PromptHost(
            make_prompt,
            voice.screen,
            lambda channel: self._greet_editor(channel, OWN_PROMPT),
            spec.terminal,
        )
        self._inviting = AttachHints(self.port, self.prompting, voice)
        self._client = OWN_PROMPT
        self._stops_on_entry = spec.stop_on_entry
        self._skips_holds = False  # once a script of commands has ended, nobody will come
        self.session: Session | None = None
        self._wanted = set(spec.debug_ranks)
        self._awaits_first_editor = bool(spec.debug_ranks and spec.wait)
        self._is_closed = False
        self._spare_link: RankLink | None = None
        self._ranks_changed = asyncio.Event()

    def begin_run(self, spec: JobSpec, probes: Probes) -> None:
        """The session, its breakpoints and the choice of ranks carry over from the last run."""
        self._spec = spec
        self._probes = probes
        self._links = Links(self._link_is_ready, self._link_is_lost, self._say_once, spec.is_served)
        self._gate = Holds(probes, self._links, not (self._awaits_first_editor or self.has_editor))
        if self.session is not None:
            self.session.begin_run(spec.world_size)

    def end_run(self) -> None:
        self._links.close()

    def note_guest(self, guest: RankInfo) -> None:
        if not self._links.guests:
            asyncio.get_running_loop().call_later(
                ABSENT_RANK_SECONDS, self._give_up_on_absent, self._gate
            )
        self._links.forget(guest.rank)  # a worker can take the place of one that has gone
        self._links.guests[guest.rank] = guest
        if self.session is not None:
            self.session.note_arrival(guest.rank)

    def _give_up_on_absent(self, gate: Holds) -> None:
        gate.waits_for_absent = False
        absent = self._chosen - self._probes.peers.keys()
        if gate is self._gate and absent and gate.waiting:
            self._screen.say(f"the ranks that have joined no longer wait for {name_ranks(absent)}")
            self._release()

    async def greet_rank(self, channel: Channel) -> None:
        await self._links.greet(channel)

    def set_aside(self, rank: int) -> None:
        """This process outlives the run, and may be a rank of a later one."""
        self._spare_link = self._links.set_aside(rank)

    def take_back(self, rank: int) -> None:
        self._gate.running.add(rank)
        if self._spare_link is not None:
            self._links.take_back(rank, self._spare_link)

    @property
    def _chosen(self) -> set[int]:
        """Of the ranks that are to be debugged, those that this run has."""
        return {rank for rank in self._wanted if rank < self._spec.world_size}

    @property
    def stopped_ranks(self) -> set[int]:
        stopped = self.session.stopped_ranks if self.session else set()
        return stopped | self._gate.held

    @property
    def held_ranks(self) -> dict[int, str]:
        """Those that wait for the user, each with what to say if it is not at a stop."""
        is_ready = self.session is not None and self.session.configured
        reason = "waiting for the other ranks" if is_ready else "waiting for a debugger"
        return dict.fromkeys(self.stopped_ranks, "") | dict.fromkeys(self._gate.waiting, reason)

    @property
    def has_editor(self) -> bool:
        return self.session is not None and self.session.attached

    @property
    def _holds_editor(self) -> bool:
        """A prompt gives way to an editor, and so does a client that has only said hello."""
        return self.has_editor and self._client == EDITOR

    @property
    def scripts_have_begun(self) -> bool:
        return len(self._gate.running) == self._spec.world_size

    def announce(self) -> None:
        self._inviting.at_start(self._spec.terminal, ranks_wait=not self._gate.is_open)

    def listen_for_all(self, port: int | None) -> str:
        """`attach --listen`."""
        address = self.port.open(port)
        self._screen.say(f"a debugger can attach on {address}")
        return address

    def serve_owner(self, editor: Channel, launch: Json) -> None:
        self._tasks.start(self._serve_editor(editor, EDITOR, launch))

    def tell_of_hang(self, kind: str) -> None:
        """A prompt that waits for a stop would wait for ever."""
        if self.session is not None and self._client != EDITOR:
            self.session.tell_of_hang(kind)

    def sum_up_hang(self, headline: str) -> None:
        """The report's stacks push its first line out of an editor's small console."""
        if self.session is not None and self._holds_editor:
            self.session.printing.say(f"in short, {headline}. Press Pause to look inside")

    def tell_of_idleness(self) -> None:
        if self.session is not None and self._client != EDITOR:
            self.session.tell_of_idleness()

    def will_debug(self, rank: int) -> bool:
        return rank in self._wanted

    def check_is_free(self) -> None:
        if self.session is not None or self.prompting.is_open:
            holder = "an editor" if self._client == EDITOR else "a prompt in another terminal"
            raise UsageError(f"{holder} is already attached to this job; leave that one first")

    async def serve_prompt(self, channel: Channel) -> None:
        """For `attach`."""
        await self._greet_editor(channel, OTHER_PROMPT)

    async def _serve_editor(self, editor: Channel, client: str, launch: Json | None = None) -> None:
        """With a `launch` request, the editor started the job, and the job ends with it."""
        from distdebug.mux.session import Session  # slow to import, and ranks need not wait for it

        focus = self.session.hand_over() if self.session is not None else None
        session = self.session = Session(editor, self, self._spec.world_size, focus)
        self._client, session.shares_screen = client, client == OWN_PROMPT
        self.prompting.withdraw_offer()
        for rank, how in self._links.lost.items():
            session.remove(rank, how)
        try:
            await session.serve(launch, ends_job=launch is not None)
        finally:
            if not session.is_handed_over:
                self.session, self._inviting.has_said_waiting = None, False
                self._screen.mirror(None)
        if (
            self._is_closed
            or session.is_handed_over
            or session.ends_job
            or len(self._links.lost) == self._spec.world_size
        ):
            return
        if not self._awaits_first_editor:  # a rerun waits only for an editor that is there
            self._gate.is_open = True
            self._release()
        for link in self._links.ready.values() if focus is not None else ():
            link.end()  # it may have left before it took them on
        if client == OWN_PROMPT and self.prompting.is_scripted:
            self._skips_holds = True
            self._release()
        elif self._gate.held or not self._gate.is_open:
            self._inviting.say_waiting()
        elif session.attached and client == EDITOR:
            self._screen.say(
                f"the debugger detached; the job runs on, and listens on {self.port.open()}"
            )
        elif session.attached and client == OTHER_PROMPT:
            self._screen.say("the prompt in the other terminal has detached; the job runs on")

    async def close(self, exit_code: int) -> None:
        self._is_closed = True
        self.port.close()
        if self.session is not None:
            await self.session.finish(exit_code)
        self.end_run()

    # What the ranks say

    def hear(self, rank: int, message: Message) -> None:
        kind = message["kind"]
        if message.get("failure"):
            self._gate.note_failure(rank)
        if kind == "debugger_started":
            self._links.started(rank)
        elif kind == "debugger_failed":
            self._screen.say(f"rank {rank} cannot be debugged, and runs on: {message['reason']}")
            self._links.lose(rank, "cannot be debugged")
        elif kind == "hold" and self._skips_holds and self.session is None:
            self._hold(rank, message)
        elif (kind == "hold" or rank in self._wanted) and rank not in self._links.ordered:
            # Started on the asking thread, debugpy needs no way into a thread that is running.
            self._wanted.add(rank)
            self._probes.peers[rank].reply(message, debug=self._links.order(rank))
        elif kind == "ready":
            self._gate.arrive(rank, message)
        elif kind == "hold":
            self._hold(rank, message)
        self._release()

    def rank_exited(self, rank: int, how: str) -> None:
        self._gate.forget(rank)
        self._links.lose(rank, how)

    # What the session asks

    async def snapshots(self, is_urgent: bool) -> dict[int, Snapshot]:
        return await self._probes.snapshots(is_urgent)

    def peek(self, rank: int, question: Message) -> asyncio.Future[Message]:
        return self._probes.peers[rank].ask("peek", **question)

    async def status(self) -> Json:
        return await self._job.status()

    def is_ending(self) -> bool:
        return self._job.is_ending()

    def host_of(self, rank: int) -> str | None:
        guest = self._links.guests.get(rank)
        return guest.host if guest else "" if rank in self._probes.peers else None

    def terminate(self) -> None:
        self._job.terminate()

    def restart(self, stops_on_entry: bool) -> None:
        try:
            self._job.restart()
        except UsageError as error:
            raise Refusal(str(error)) from None
        self._stops_on_entry = stops_on_entry or self._spec.stop_on_entry

    def report_stop(self, text: str) -> None:
        if self._client != OWN_PROMPT:
            self._screen.say(text, mirrored=False)
        if self.session is not None:
            self._gate.note_stops(self.session.stopped_ranks)
            self._release()

    def debug(self, ranks: Set[int]) -> None:
        self._wanted |= ranks
        for rank in sorted(ranks - self._links.ordered - self._links.lost.keys()):
            self._gate.start_debugger(rank)

    async def editor_attached(self, session: Session) -> None:
        self._screen.mirror(
            None if session.shares_screen else session.printing.mirror, session.wants_rank_output
        )
        self._stops_on_entry |= self._client != EDITOR and not self._gate.is_open
        if not self._wanted and not session.ends_job:
            self.debug(EVERY_RANK)
        for link in self._links.ready.values():
            self._tasks.start(self._add(session, link))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until_prepared(session), _RANKS_START_SECONDS)
        if self._wanted:
            text = f"debugging {name_ranks(self._chosen)} of {self._spec.world_size}"
            if not self._chosen:
                text = f"debugging {name_ranks(self._wanted)}, once the script starts its ranks"
            if session.shares_screen:
                text += "; `debug all` adds the rest" * (len(self._chosen) < self._spec.world_size)
                text += "; `h` lists the commands"
            self._screen.say(text)
            if self._client == EDITOR:
                session.printing.say("type `help distdebug` here for the console's commands")

    def editor_configured(self) -> None:
        self._release()

    # Connections

    async def _greet_editor(self, editor: Channel, client: str = EDITOR) -> None:
        """A connection is an editor only once it has sent `initialize`, so probes harm nothing."""
        try:
            request = await asyncio.wait_for(editor.receive(), _GREETING_SECONDS)
        except (FramingError, asyncio.TimeoutError):
            return
        if request is None or not is_request(request):
            return
        if request["command"] != "initialize":
            editor.refuse(request, "send initialize first")
        elif self.session is not None and (client != EDITOR or self._holds_editor):
            reason = "another editor is already attached to this job; detach that one first"
            editor.refuse(request, reason, show_user=True)
        elif answer_initialize(editor, request):
            await self._serve_editor(editor, client)

    def _link_is_ready(self, link: RankLink) -> None:
        if self.session is not None and self.session.attached:
            self._tasks.start(self._add(self.session, link))

    def _link_is_lost(self, rank: int, how: str) -> None:
        if self.session is not None:
            self.session.remove(rank, how)
        self._release()

    async def _add(self, session: Session, link: RankLink) -> None:
        if self._links.ready.get(link.rank) is link:
            await session.add(link)
        self._release()

    async def _until_prepared(self, session: Session) -> None:
        while (self._wanted & {*self._probes.peers}) - session.prepared - self._links.lost.keys():
            self._ranks_changed.clear()
            await self._ranks_changed.wait()

    # Ranks that wait

    def _hold(self, rank: int, message: Message) -> None:
        self._gate.hold(rank, message)
        if self.session is not None and self.session.attached:
            return
        if self._skips_holds:
            self._say_once(f"rank {rank} {message['reason']}, and goes on: the commands have ended")
            return
        self._screen.say(f"rank {rank} {message['reason']}")
        self._inviting.for_held_rank(rank)

    def _release(self) -> None:
        self._ranks_changed.set()
        session = self.session
        prepared = session.prepared if session is not None and session.configured else None
        unprepared = (
            self._chosen - self._links.lost.keys() - prepared if prepared is not None else set()
        )
        awaited = unprepared if self._gate.waits_for_absent else unprepared & {*self._probes.peers}
        if prepared is not None and not awaited:
            self._gate.is_open, self._awaits_first_editor = True, False
        has_let_in = self._gate.let_in(self._stops_on_entry, unprepared)
        if has_let_in and self.scripts_have_begun and self._chosen:
            self._stops_on_entry = self._spec.stop_on_entry
        self._gate.end_holds(prepared, self._skips_holds)
