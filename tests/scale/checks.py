"""What must hold for every stream, however it ended."""

from agent_sync.testing.invariants import check_run


def read_to_end(stream, seen=()):
    """The result, once the stream has been found balanced and its transcript sendable."""
    result = stream.result(30)
    events = [*seen, *stream]
    check_run(events, result)
    assert events[0].run_id == result.run_id == stream.run_id
    return result


def read_until(stream, kind):
    seen = []
    for event in stream:
        seen.append(event)
        if event.type == kind:
            return seen
    raise AssertionError(f"The run ended with no {kind}: {stream.result().error!r}")
