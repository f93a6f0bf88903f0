/*
 * Time to import each module, with and without the modules that it imports.
 */
#pragma D tool python/imports
#pragma D option quiet

self int depth;
self uint64_t nested[int];

python:::import-find-load-start
{
    self->depth++;
    self->start[self->depth] = timestamp;
}

python:::import-find-load-done
/self->depth/
{
    this->us = (timestamp - self->start[self->depth]) / 1000;
    this->module = args->found ? args->module : strjoin(args->module, " (failed)");
    @own[this->module] = sum(this->us - self->nested[self->depth]);
    @total[this->module] = sum(this->us);
    self->start[self->depth] = 0;
    self->nested[self->depth] = 0;
    self->depth--;
    self->nested[self->depth] += this->us;
}

END
{
    printf("%10s %10s  %s\n", "SELF_US", "TOTAL_US", "MODULE");
    printa("%@10d %@10d  %s\n", @own, @total);
}
