-- Records that an owner has restored what it could.

even_at_maxmemory()
call('HSET', meta, 'attestation:' .. args.owner, ARGV[2])
