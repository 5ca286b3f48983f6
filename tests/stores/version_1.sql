-- A paused conversation as the first release wrote it. Every later release must resume it; never edit this file.
PRAGMA application_id = 1097290617;
PRAGMA user_version = 1;
CREATE TABLE conversations (id TEXT PRIMARY KEY, head TEXT NOT NULL, written_at REAL NOT NULL);
CREATE TABLE messages (
    conversation_id TEXT NOT NULL, position INTEGER NOT NULL, data TEXT NOT NULL,
    PRIMARY KEY (conversation_id, position)
);
INSERT INTO conversations VALUES ('c', '{"format":"agent_sync.conversation","version":1,"revision":"437c8d01c6f7c61d","count":3,"pause":{"format":"agent_sync.checkpoint","version":1,"paused":[{"id":"call_1","pending":[{"id":"call_1","name":"refund","arguments":{"amount":5},"invalid_arguments":null,"question":null}],"saved":null}],"spent":{"turns":1,"tool_calls":1,"output_tokens":5,"cost":0.0,"seconds":0.5}}}', 1798884000.0);
INSERT INTO messages VALUES
    ('c', 0, '{"role":"user","text":"Refund my caf\u00e9"}'),
    ('c', 1, '{"role":"assistant","tool_calls":[{"id":"call_1","name":"refund","arguments":{"amount":5}}],"stop_reason":"tool_use","usage":{"input_tokens":10,"output_tokens":5},"model":"scripted","provider":"scripted","api":"scripted"}'),
    ('c', 2, '{"role":"tool","tool_call_id":"call_1","tool_name":"refund","text":"This call is waiting for the user''s decision, and has not been carried out.","is_error":true}');
