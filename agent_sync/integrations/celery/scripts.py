"""Every change to a run, as one atomic step inside Redis.

A run has three keys. `run` is a hash: its `order`, its `state` ("queued", the name of the worker that took it, or
"ended"), when it is `due` to be heard from, and the reason of a `stop`. `events` is a stream whose entry n has the id
0-n. `bell` is a list on which the worker waits. In a conversation, `latest` holds the id of its newest run.
A script that a worker or a reader calls may be repeated, in case its answer was lost.
All times are milliseconds on Redis's clock, so the machines' clocks need not agree.
"""

__all__ = ["ABANDON", "APPEND", "CLAIM", "CREATE", "RENEW", "REVIEW", "STOP"]

_SHARED = """
local run, events, bell, latest = unpack(KEYS)
local ttl = tonumber(ARGV[1])

local function now()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function server()
    return string.match(redis.call('INFO', 'server'), 'run_id:(%w+)') or ''
end

local function keep(span)
    redis.call('PEXPIRE', run, span)
    redis.call('PEXPIRE', events, span)
    if latest then redis.call('PEXPIRE', latest, span) end
end

local function lease(span)
    redis.call('HSET', run, 'due', now() + span)
    keep(ttl + span)
end

local function ring()
    redis.call('RPUSH', bell, 1)
    redis.call('PEXPIRE', bell, ttl)
end

local function close(state)
    redis.call('HSET', run, 'state', 'ended')
    keep(ttl)
    if state ~= 'queued' then ring() end
end

local function abandon(state, kind, cause)
    redis.call('XADD', events, '0-' .. redis.call('XLEN', events) + 1, kind, cause)
    close(state)
    return 'ended'
end

-- The state, once a run that is overdue has been ended.
local function review()
    local state, due, deadline, origin = unpack(redis.call('HMGET', run, 'state', 'due', 'deadline', 'server'))
    if not state or state == 'ended' then return state end
    local time = now()
    if state ~= 'queued' then
        return time < tonumber(due) and state or abandon(state, 'lost', 'silent')
    end
    -- A Redis that came back from an older copy shows as queued a run that a worker has already taken.
    if origin ~= server() then return abandon(state, 'lost', 'restarted') end
    if deadline and time >= tonumber(deadline) then return abandon(state, 'cancelled', 'timeout') end
    return time < tonumber(due) and state or abandon(state, 'lost', 'unclaimed')
end
"""

CREATE = f"""{_SHARED}
local order, patience, timeout, id, after = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5], ARGV[6]
if latest then
    if (redis.call('GET', latest) or after) ~= after then return false end
    redis.call('SET', latest, id)
end
redis.call('HSET', run, 'order', order, 'state', 'queued', 'server', server())
if timeout then redis.call('HSET', run, 'deadline', now() + timeout) end
lease(patience)
return true
"""

CLAIM = f"""{_SHARED}
local worker, patience = ARGV[2], ARGV[3]
local state = review()
if state ~= 'queued' and state ~= worker then return false end
redis.call('HSET', run, 'state', worker)
lease(patience)
local order, deadline = unpack(redis.call('HMGET', run, 'order', 'deadline'))
return {{order, deadline and math.max(deadline - now(), 0)}}
"""

RENEW = f"""{_SHARED}
local worker, patience = ARGV[2], ARGV[3]
local state, stop = unpack(redis.call('HMGET', run, 'state', 'stop'))
if state ~= worker then return false end
lease(patience)
return {{stop}}
"""

APPEND = f"""{_SHARED}
local worker, patience, before, last = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5] == '1'
local state, stop = unpack(redis.call('HMGET', run, 'state', 'stop'))
if state ~= worker then return false end
local length = redis.call('XLEN', events)
if length < before then
    abandon(state, 'lost', 'forgotten')
    return false
end
for n = length + 1, before + #ARGV - 5 do
    redis.call('XADD', events, '0-' .. n, 'event', ARGV[n - before + 5])
end
if last then close(state) elseif length == 0 then keep(ttl + patience) end
return {{stop}}
"""

STOP = f"""{_SHARED}
local reason = ARGV[2]
local state = review()
local earlier = redis.call('HGET', run, 'stop')
if state == 'queued' then
    abandon(state, 'cancelled', reason:byte() == 0 and 'stopped after its turn' or reason)
elseif state and state ~= 'ended' and (not earlier or earlier:byte() == 0) then
    redis.call('HSET', run, 'stop', reason)
    ring()
end
"""

ABANDON = f"""{_SHARED}
local kind, cause, only_queued = ARGV[2], ARGV[3], ARGV[4] == '1'
local state = redis.call('HGET', run, 'state')
if not state or state == 'ended' or (only_queued and state ~= 'queued') then return false end
return abandon(state, kind, cause)
"""

REVIEW = f"""{_SHARED}
local state = review()
return state and {{redis.call('XLEN', events), state ~= 'ended'}}
"""
