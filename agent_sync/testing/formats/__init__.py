"""The server's side of each wire format: how it writes a reply, and which requests it refuses.

Each module has `frames(reply, number)`, the pieces of a stream that carry output and those that end it;
`whole(reply, number)`, an unstreamed body; and `check(body)`. `number` counts the server's requests.
None shares code with the clients in `agent_sync.providers`, so that the two sides check each other.
"""
