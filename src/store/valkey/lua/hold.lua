-- Holds a list of keys for a claim whose batch raises their floors. A key is held as an identity is.
local id, made_at, description, list = unpack(ARGV, 3)
make_room(list)
local stamp, lists, key_lists = open_claim(id, made_at, description)
put(list_field('g', stamp, key_lists + 1), list)
put('c' .. id, pack('>c8I2I2', stamp, lists, key_lists + 1))
local keys, fields, buckets = fetch(list)
for index, key in ipairs(keys) do
  local bucket = changed[fields[index]] or buckets[index] or ''
  if not seek(bucket, key .. stamp, 1) then
    put_bucket(fields[index], bucket, bucket .. key .. stamp)
  end
end
close()
