-- Changes what the next beat of every replica reports, so that each inspects all parts.

even_at_maxmemory()
call('HSET', meta, 'summons', count_write())
