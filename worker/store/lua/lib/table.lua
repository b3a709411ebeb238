-- The join table: one Redis hash whose fields are the buckets of a linear hash table. A bucket is
-- its entries end to end, so a decision costs about 20 bytes and no key or field of its own:
--   8 bytes  hash of the experiment and the decision id; the first 4 choose the bucket
--   4 bytes  stamp: the Unix second from which the entry's window of life is counted
--   1 byte   1 if it holds a reward that has no impression
--   1 byte   length of what follows: the decision's marks, in MessagePack
local HEAD, SMALLEST = 14, 64
local size, entries = tonumber(meta.size) or SMALLEST, tonumber(meta.entries) or 0

-- Buckets below `size - half` have been split, and use one more bit of the hash than the others.
local function half_of(buckets)
  local _, exponent = math.frexp(buckets)
  return 2 ^ (exponent - 1)
end
local half = half_of(size)

local function bucket_of(hash)
  local bucket = hash % (half + half)
  return bucket < size and bucket or bucket - half
end
