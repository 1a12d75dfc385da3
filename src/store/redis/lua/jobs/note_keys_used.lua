-- Passes the sizes of the parts that hold keys on to the other replicas.

even_at_maxmemory()
call('HSET', meta, 'keys-used', cjson.encode(args.used))
