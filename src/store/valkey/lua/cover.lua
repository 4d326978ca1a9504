-- Notes the log positions that the shard covers. Any earlier state of the shard has earlier ones.
put('P', ARGV[3])
close()
