"""Seeded random walks over two copies of one stored conversation, against a plain list of what must be there."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from agent_sync import Agent, Conversation, ConversationConflictError, Deny, MemoryStore, RunError, tool
from agent_sync.history.repair import repair
from agent_sync.testing import ScriptedModel, refuse, say
from agent_sync.testing.invariants import check_run


class Walk:
    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self.ran, self.approved = Counter(), set()
        self.statuses = Counter()

        def look(number: int) -> str:
            self.ran[number] += 1
            return f"did {number}"

        @tool(needs_approval=True)
        def pay(number: int) -> str:
            assert number in self.approved
            return look(number)

        self.agent = Agent(ScriptedModel(self.reply), tools=[look, pay])
        self.store = MemoryStore()
        self.chats = [self.open(), self.open()]
        self.messages, self.pending = [], ()

    def open(self):
        return Conversation(self.agent, store=self.store, id="c")

    def reply(self, request):
        # The model's thread may outlive a cancelled run, so it draws on a generator of its own.
        dice = random.Random(f"{self.seed} {self.step} {len(request.messages)}")
        calls = [(dice.choice(["look", "pay"]), {"number": dice.getrandbits(60)}) for _ in range(dice.randint(1, 3))]
        return dice.choice([say("a", "b")] * 3 + [say("c", calls=calls)] * 3 + [say("d", end="drop"), refuse(400)])

    def take(self, step):
        self.step = step
        index = self.random.randrange(2)
        chat = self.chats[index]
        action = self.random.choice(["prompt"] * 3 + ["resume"] * 3 + ["retry", "reopen", "reload", "reload", "queue"])
        if action == "reopen":
            self.chats[index] = self.open()
        elif action == "reload":
            chat.reload()
        elif action == "queue":
            self.random.choice([chat.steer, chat.follow_up])(f"remark {step}")
        else:
            self.attempt(chat, action)
        stored = self.open()
        assert (stored.messages, stored.pending) == (self.messages, self.pending)
        assert not chat.is_running and set(self.ran.values()) <= {1}
        reported = {message.text for message in stored.messages}
        assert all(f"did {number}" in reported for number in self.ran)

    def attempt(self, chat, action):
        events = []
        try:
            self.run(chat, action, events)
        except ConversationConflictError:
            assert not events and action == "resume" and not self.pending
            return
        except ValueError:
            assert action == "retry" and not events
            return
        assert chat.wait_for_idle(5)
        result = events[-1].result
        check_run(events, result)
        self.statuses[result.status] += 1
        if result.new_messages:
            said = [message for message in self.messages if message.role == "user"]
            assert [message for message in result.messages if message.role == "user"][: len(said)] == said
            assert len(repair(result.messages)) == len(result.messages)
            self.messages, self.pending = result.messages, result.pending
        assert chat.messages == self.messages

    def run(self, chat, action, events):
        trouble, when = (
            self.random.choice([None, None, None, "cancel", "interrupt", "crash"]),
            self.random.randint(1, 20),
        )

        def listen(event):
            events.append(event)
            if len(events) == when and trouble == "cancel":
                chat.cancel()
            elif len(events) == when and trouble:
                raise KeyboardInterrupt if trouble == "interrupt" else OSError

        if action == "resume":
            argument = {call.id: self.random.choice([True, True, Deny()]) for call in chat.pending}
            self.approved |= {call.arguments["number"] for call in chat.pending if argument[call.id] is True}
            way = self.random.choice([chat.resume, chat.resume_stream])
        else:
            argument = f"prompt {self.step}" if action == "prompt" else None
            way = self.random.choice([chat.prompt, chat.stream, chat.start])
        leave_after = self.random.choice([self.random.randint(1, 15), 1000, 1000])
        with suppress(RunError, KeyboardInterrupt):
            run = way(argument, on_event=listen)
            if way in (chat.stream, chat.resume_stream):
                with run:
                    for _ in zip(range(leave_after), run, strict=False):
                        pass


@pytest.mark.parametrize("seed", range(30))
def test_the_store_always_holds_what_the_runs_committed(seed):
    walk = Walk(seed)
    for step in range(100):
        walk.take(step)
    assert len(walk.statuses) >= 3 and walk.ran
