-- wrk's script. Arguments: the request body, a file with the expected response, the placeholder for five
-- digits in both, and a file of bearer tokens to rotate through, which may be empty. Every request gets new
-- digits, and a response is correct only if it is the expected text for the digits of a pending request.
-- The last line printed is the report, as JSON.

local threads = {}
local body, placeholder, digits_at
local parts, tokens = {}, {}
local serial, pending = 0, {}
correct, incorrect = 0, 0

function setup(thread)
   table.insert(threads, thread)
end

function init(args)
   body, placeholder = args[1], args[3]
   local expected = assert(io.open(args[2], "rb")):read("*a")
   digits_at = assert(expected:find(placeholder, 1, true), "the response must repeat the call's digits")
   for part in (expected .. placeholder):gmatch("(.-)" .. placeholder) do table.insert(parts, part) end
   for token in io.lines(args[4]) do table.insert(tokens, "Bearer " .. token) end
end

function request()
   serial = (serial + 1) % 100000
   local digits = string.format("%05d", serial)
   pending[digits] = true
   if #tokens > 0 then wrk.headers["Authorization"] = tokens[serial % #tokens + 1] end
   return wrk.format("POST", nil, nil, (body:gsub(placeholder, digits)))
end

function response(status, headers, text)
   local digits = text:sub(digits_at, digits_at + 4)
   if status == 200 and pending[digits] and text == table.concat(parts, digits) then
      pending[digits] = nil
      correct = correct + 1
   else
      if incorrect == 0 then print("The first incorrect response: " .. status .. " " .. text:sub(1, 2000)) end
      incorrect = incorrect + 1
   end
end

function done(summary, latency)
   local errors = summary.errors
   print(string.format(
      '{"correct": %d, "incorrect": %d, "failed": %d, "seconds": %f, "p99_ms": %f}',
      threads[1]:get("correct"), threads[1]:get("incorrect"),
      errors.connect + errors.read + errors.write + errors.timeout,
      summary.duration / 1e6, latency:percentile(99) / 1e3))
end
