/*
 * Runs of Python's cycle collector: their time and what they found, by generation.
 */
#pragma D tool python/gc
#pragma D option quiet

python:::gc-start
{
    self->start = timestamp;
    self->generation = args->generation;
}

python:::gc-done
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    @runs[self->generation] = count();
    @found[self->generation] = sum(args->unreachable);
    @total[self->generation] = sum(this->us);
    @longest[self->generation] = max(this->us);
    self->start = 0;
}

END
{
    printf("%10s %8s %12s %10s %10s\n", "GENERATION", "RUNS", "UNREACHABLE", "TOTAL_US", "MAX_US");
    setopt("aggsortkey");
    printa("%10d %@8d %@12d %@10d %@10d\n", @runs, @found, @total, @longest);
    setopt("aggsortkey", "false");
}
