/* How well the cache serves each key. */
#pragma D option quiet

cache:::lookup
{
    @lookups[args->key] = count();
    @hits[args->key] = sum(args->hit);
}

cache:::evict
{
    @evictions[args->key] = count();
}

END
{
    printa("%-4s %@5d lookups %@5d hits %@5d evictions\n", @lookups, @hits, @evictions);
}
