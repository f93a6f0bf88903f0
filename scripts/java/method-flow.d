/*
 * Each Java call and return, indented by depth. An argument keeps to classes that start with it.
 */
#pragma D tool java/method-flow
#pragma D option quiet
#pragma D option defaultargs

self int depth;

hotspot:::method-entry
/index(args->class_name, $$1) == 0/
{
    printf("%4d %*s-> %s.%s\n", args->thread_id, 2 * self->depth, "", args->class_name, args->method_name);
    self->depth++;
}

hotspot:::method-return
/index(args->class_name, $$1) == 0/
{
    self->depth -= self->depth > 0;
    printf("%4d %*s<- %s.%s\n", args->thread_id, 2 * self->depth, "", args->class_name, args->method_name);
}
