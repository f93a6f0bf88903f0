/*
 * Time in each Java method, with and without its callees. An argument keeps to classes that start with it.
 */
#pragma D tool java/method-times
#pragma D option quiet
#pragma D option defaultargs

/*
 * HotSpot can miss the return of an inlined method that throws, so calls are paired by method and level of recursion,
 * not by depth. The addresses of a method's three names identify it.
 */
self int level[int64_t, int64_t, int64_t];
self uint64_t charged;

hotspot:::method-entry
/index(args->class_name, $$1) == 0/
{
    this->level = ++self->level[arg1, arg3, arg5];
    self->charged_before[arg1, arg3, arg5, this->level] = self->charged;
    self->start[arg1, arg3, arg5, this->level] = timestamp;
    @calls[args->class_name, args->method_name] = count();
}

hotspot:::method-return
/this->level = self->level[arg1, arg3, arg5]/
{
    this->total = timestamp - self->start[arg1, arg3, arg5, this->level];
    this->own = this->total - (self->charged - self->charged_before[arg1, arg3, arg5, this->level]);
    self->charged += this->own;
    @own[args->class_name, args->method_name] = sum(this->own);
    @total[args->class_name, args->method_name] = sum(this->total);
    self->start[arg1, arg3, arg5, this->level] = 0;
    self->charged_before[arg1, arg3, arg5, this->level] = 0;
    self->level[arg1, arg3, arg5]--;
}

END
{
    normalize(@own, 1000);
    normalize(@total, 1000);
    printf("%12s %12s %10s  %s\n", "SELF_US", "TOTAL_US", "CALLS", "METHOD");
    printa("%@12d %@12d %@10d  %s.%s\n", @own, @total, @calls);
}
