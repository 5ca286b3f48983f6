"""Every change to a run, as one atomic step inside Redis.

A run has three keys. `run` is a hash: its job (the field `order`), its `state` ("queued", the name of the worker that
took it, or "ended"), when it is `due` to be heard from, the reason of a `stop`, its `readers`, and the key of the
`pause` that it resumes. `events` is a stream whose entry n has the id 0-n. `bell` is a list on which the worker waits.
A script that a worker or a reader calls may be repeated, in case its answer was lost.
All times are milliseconds on Redis's clock, so the machines' clocks need not agree.
"""

__all__ = ["ABANDON", "APPEND", "CLAIM", "CREATE", "RENEW", "REPORT", "REVIEW", "STOP", "STOP_AFTER_TURN"]

_SHARED = """
local run, events, bell = unpack(KEYS)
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

local function free_pause()
    local pause = redis.call('HGET', run, 'pause')
    if pause then redis.call('DEL', pause) end
end

local function abandon(state, kind, cause)
    if state == 'queued' and cause ~= 'restarted' then free_pause() end
    redis.call('XADD', events, '0-' .. redis.call('XLEN', events) + 1, kind, cause)
    close(state)
    return 'ended'
end

-- The reason to stop, whether to stop after this turn, and how long is left of the grace of a reader that has left.
local function requests()
    local stop, soft, deserted, why = unpack(redis.call('HMGET', run, 'stop', 'soft', 'deserted', 'why'))
    local left = not stop and deserted and deserted - now()
    if left and left <= 0 then
        stop, left = why, false
        redis.call('HSET', run, 'stop', why)
    end
    return {stop, soft, left}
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
    local stop = requests()[1]
    if stop then return abandon(state, 'cancelled', stop) end
    if deadline and time >= tonumber(deadline) then return abandon(state, 'cancelled', 'timeout') end
    return time < tonumber(due) and state or abandon(state, 'lost', 'unclaimed')
end
"""

CREATE = f"""{_SHARED}
local job, patience, timeout, pause, remembered = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5], ARGV[6]
if pause ~= '' then
    if not redis.call('SET', pause, 1, 'NX', 'PX', remembered) then return false end
    redis.call('HSET', run, 'pause', pause)
end
redis.call('HSET', run, 'order', job, 'state', 'queued', 'server', server())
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
local job, deadline = unpack(redis.call('HMGET', run, 'order', 'deadline'))
return {{job, deadline and math.max(deadline - now(), 0)}}
"""

RENEW = f"""{_SHARED}
local worker, patience = ARGV[2], ARGV[3]
local state = redis.call('HGET', run, 'state')
if state ~= worker then return false end
lease(patience)
return requests()
"""

APPEND = f"""{_SHARED}
local worker, patience, before, ending = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5]
local state = redis.call('HGET', run, 'state')
if state ~= worker then return false end
local length = redis.call('XLEN', events)
if length < before then
    abandon(state, 'lost', 'forgotten')
    return false
end
for n = length + 1, before + #ARGV - 5 do
    redis.call('XADD', events, '0-' .. n, 'event', ARGV[n - before + 5])
end
if ending == 'unused' then free_pause() end
if ending ~= '' then close(state) elseif length == 0 then keep(ttl + patience) end
return requests()
"""

STOP = f"""{_SHARED}
local reason = ARGV[2]
local state = review()
if state == 'queued' then
    abandon(state, 'cancelled', reason)
elseif state and state ~= 'ended' and redis.call('HSETNX', run, 'stop', reason) == 1 then
    ring()
end
"""

STOP_AFTER_TURN = f"""{_SHARED}
local state = review()
if state == 'queued' then
    abandon(state, 'cancelled', 'stopped after its turn')
elseif state and state ~= 'ended' and redis.call('HSETNX', run, 'soft', 1) == 1 then
    ring()
end
"""

REPORT = f"""{_SHARED}
local reader, span, grace, reason = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local state, text, deserted = unpack(redis.call('HMGET', run, 'state', 'readers', 'deserted'))
if not state or state == 'ended' then return end
local time, readers = now(), cjson.decode(text or '{{}}')
readers[reader] = time + span
for name, expiry in pairs(readers) do
    if expiry <= time then readers[name] = nil end
end
redis.call('HSET', run, 'readers', cjson.encode(readers))
if grace then redis.call('HSET', run, 'grace', grace, 'why', reason) end
local last_grace = redis.call('HGET', run, 'grace')
if next(readers) then
    redis.call('HDEL', run, 'deserted')
elseif last_grace and (grace or not deserted) then
    redis.call('HSET', run, 'deserted', time + last_grace)
    if state == 'queued' then review() else ring() end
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
