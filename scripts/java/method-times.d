/*
 * Time in each Java method, with and without its callees. An argument keeps to classes that start with it.
 */
#pragma D option quiet
#pragma D option defaultargs

self int depth;
self uint64_t callees[int];

hotspot:::method-entry
/index(args->class_name, $$1) == 0/
{
    self->depth++;
    self->start[self->depth] = timestamp;
}

/* A method that was entered before tracing began returns at depth 0. */
hotspot:::method-return
/self->depth && index(args->class_name, $$1) == 0/
{
    this->ns = timestamp - self->start[self->depth];
    @own[args->class_name, args->method_name] = sum(this->ns - self->callees[self->depth]);
    @total[args->class_name, args->method_name] = sum(this->ns);
    @calls[args->class_name, args->method_name] = count();
    self->start[self->depth] = 0;
    self->callees[self->depth] = 0;
    self->depth--;
    self->callees[self->depth] += this->ns;
}

END
{
    normalize(@own, 1000);
    normalize(@total, 1000);
    printf("%12s %12s %10s  %s\n", "SELF_US", "TOTAL_US", "CALLS", "METHOD");
    printa("%@12d %@12d %@10d  %s.%s\n", @own, @total, @calls);
}
