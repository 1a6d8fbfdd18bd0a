-- The script for wrk. Its arguments are a folder with the requests' bodies, in files named by
-- their numbers; how many there are; the number to begin with; and a mode, which is "fixed",
-- "in-turn" or "unread".
--
-- wrk does not say which connection an answer came on. So a thread with several connections sends
-- one request throughout, and only a thread with one connection sends them all in turn.

local threads = {}

local digits = {}
for byte = 0, 255 do digits[string.char(byte)] = ("%02x"):format(byte) end

-- A string that passes from a thread to `done` would be cut at its first zero byte.
local function hex(text)
  return (text:gsub(".", digits))
end

function setup(thread)
  thread:set("offset", #threads)
  table.insert(threads, thread)
end

function init(args)
  local count, first, mode = tonumber(args[2]), tonumber(args[3]), args[4]
  local sample, requests, seen = (first + offset) % count, {}, {}
  folder, refused, refusal, samples, bodies, times = args[1], 0, "", {}, {}, {}

  wrk.method = "POST"
  for number = 0, count - 1 do
    if number == sample or mode == "in-turn" then
      local file = assert(io.open(folder .. "/" .. number, "rb"))
      wrk.body = file:read("*a")
      requests[number], seen[number] = wrk.format(), {}
      file:close()
    end
  end

  -- With no request function, wrk sends wrk.body each time, and does not copy it.
  if mode == "in-turn" then request = function() return requests[sample] end end
  -- With no response function, it keeps no answers.
  if mode == "unread" then return end

  -- Most answers recur to the bit, so each distinct one is kept once, with a count.
  response = function(status, headers, body)
    if status == 200 then
      local place = seen[sample][body]
      if not place then
        place = #bodies + 1
        seen[sample][body] = place
        samples[place], bodies[place], times[place] = sample, hex(body), 0
      end
      times[place] = times[place] + 1
    else
      refused, refusal = refused + 1, status .. " " .. (body:sub(1, 200):gsub("%c", " "))
    end
    if mode == "in-turn" then sample = (sample + 1) % count end
  end
end

-- It writes a line of figures, and then a line for each distinct answer and each thread's refusals.
function done(summary, latency)
  local file, errors = assert(io.open(threads[1]:get("folder") .. "/result", "wb")), summary.errors
  file:write(("%d %d %d %d %d %d %d\n"):format(
    summary.requests, summary.duration, summary.bytes, latency:percentile(50),
    latency:percentile(99), errors.status,
    errors.connect + errors.read + errors.write + errors.timeout))
  for _, thread in ipairs(threads) do
    local samples, times = thread:get("samples"), thread:get("times")
    for place, body in ipairs(thread:get("bodies")) do
      file:write(("answer %d %d %s\n"):format(times[place], samples[place], body))
    end
    if thread:get("refused") > 0 then
      file:write(("refusal %d %s\n"):format(thread:get("refused"), thread:get("refusal")))
    end
  end
  file:close()
end
