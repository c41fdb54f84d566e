-- This is Argo CD's health check for all four of Sluice's kinds. Argo CD passes the object as `obj`.
if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "the coordinator has yet to see this spec" }
end

---@type table<string, boolean>
local holds = {}
for _, condition in ipairs(obj.status.conditions) do
  holds[condition.type] = condition.status == "True"
end

---@type string
local status = "Progressing"
if holds.Degraded then
  status = "Degraded"
elseif holds.Complete then
  -- A paused pool is complete too, so that it holds up no later sync wave.
  status = "Healthy"
elseif obj.status.state == "Paused" then
  status = "Suspended"
end
return { status = status, message = obj.status.message }
