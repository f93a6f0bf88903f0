/*
 * Each method that the JIT compiles, then the time spent in each compiler.
 */
#pragma D tool java/jit
#pragma D option quiet

BEGIN
{
    printf("%-8s %10s  %s\n", "COMPILER", "TIME_US", "METHOD");
}

hotspot:::method-compile-begin
{
    self->start = timestamp;
}

hotspot:::method-compile-end
/self->start/
{
    this->us = (timestamp - self->start) / 1000;
    printf("%-8s %10d  %s.%s%s\n", args->compiler, this->us, args->class_name, args->method_name,
        args->succeeded ? "" : " (failed)");
    @methods[args->compiler] = count();
    @total[args->compiler] = sum(this->us);
    self->start = 0;
}

END
{
    printa("%s: %@d compilations in %@d us\n", @methods, @total);
}
