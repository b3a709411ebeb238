-- A cell is one arm, segment and group of an experiment. It gets its number here, within the caps.
-- The `cells` hash has c+NAME for each number, a+ARM and s+SEGMENT for each one seen, how many there
-- are of each under #c, #a and #s, and the #epoch, which changes when readers must start over.
local cells_in_shard, undeclared = tonumber(meta.cells) or 0, nil
local admitting = {}

local function lookup(experiment, field)
  local value = experiment.known[field]
  if value == nil then
    value = tonumber(call('HGET', experiment.cells, field)) or false
    experiment.known[field] = value
  end
  return value
end

local function set(experiment, field, value)
  if not admitting[experiment] then admitting[experiment] = {} end
  experiment.known[field], admitting[experiment][field] = value, value
end

local function is_full(experiment, kind, name, cap)
  return not lookup(experiment, kind .. name) and (lookup(experiment, '#' .. kind) or 0) >= cap
end

local function note(experiment, kind, name)
  if not lookup(experiment, kind .. name) then
    local number = lookup(experiment, '#' .. kind) or 0
    set(experiment, kind .. name, number)
    set(experiment, '#' .. kind, number + 1)
  end
  return experiment.known[kind .. name]
end

local function cell_field(arm, segment, group) return 'c' .. arm .. '\255' .. segment .. '\255' .. group end

-- The cell's number, and whether its segment was dropped; or false and the cap that refuses it.
-- A declared arm is never refused, whatever else has flooded the store.
local function admit(experiment, arm, segment, group, is_declared)
  local name, caps = string.sub(cell_field(arm, segment, group), 2), args.caps
  local cell = lookup(experiment, 'c' .. name)
  if cell then return cell, false end
  local no_room = cells_in_shard >= caps.cells
  if segment ~= '' and (no_room or is_full(experiment, 's', segment, caps.segments)) then
    local whole, cap = admit(experiment, arm, '', group, is_declared)
    return whole, cap or true
  end
  local is_new = not lookup(experiment, '#epoch')
  if not is_declared then
    if no_room and not lookup(experiment, 'a' .. arm) then return false, 'cells' end
    if is_full(experiment, 'a', arm, caps.arms) then return false, 'arms' end
    if is_new and not experiment.said.declared then
      undeclared = undeclared or call('HLEN', shard.undeclared)
      if undeclared >= caps.experiments then return false, 'experiments' end
      undeclared = undeclared + 1
      stage('HSET', shard.undeclared, {experiment.name, 1})
    end
  end
  if is_new then set(experiment, '#epoch', next_version()) end
  note(experiment, 'a', arm)
  if segment ~= '' then note(experiment, 's', segment) end
  cell, cells_in_shard = note(experiment, 'c', name), cells_in_shard + 1
  append(experiment.new_rows, field_of('n', cell), name)
  return cell, false
end

-- Calls `found(wanted, cell, cap)` for each {arm, segment, group, is_declared, ...} of the experiment.
local function admit_all(experiment, found)
  local wanted, fields = experiment.said.cells, {}
  for i, cell in ipairs(wanted) do fields[i] = cell_field(cell[1], cell[2], cell[3]) end
  local stored = hmget(experiment.cells, fields)
  experiment.known = {}
  for i, want in ipairs(wanted) do
    local cell, cap = tonumber(stored[i]), false
    if not cell then cell, cap = admit(experiment, want[1], want[2], want[3], want[4]) end
    if cell then experiment.arm_of[cell] = want[1] end
    found(want, cell, cap)
  end
  if not admitting[experiment] then return end
  local written = {}
  for field, value in pairs(admitting[experiment]) do append(written, field, value) end
  stage('HSET', experiment.cells, written)
  stage('HSET', shard.meta, {'cells', cells_in_shard})
end
