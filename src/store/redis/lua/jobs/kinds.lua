-- Replies with the kinds of dead letter that there are.

return call('SMEMBERS', kinds)
