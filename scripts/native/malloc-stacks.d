/*
 * The 20 stacks that ask malloc, calloc and realloc for the most bytes.
 */
#pragma D tool native/malloc-stacks
#pragma D option quiet

/*
 * One request is counted once, though calloc and realloc may pass it on to malloc: by a call or, as realloc(NULL, n)
 * does, by a tail call, which comes after the return probe and has the same return address.
 */
inline uintptr_t returns_to = *(uintptr_t *)copyin(uregs[R_SP], 8);

self int inside;
self uintptr_t caller;

pid$target::malloc:entry
{
    if (!self->inside && (!self->caller || self->caller != returns_to))
        @bytes[ustack(12)] = sum(arg0);
    self->caller = 0;
}

pid$target::calloc:entry  { @bytes[ustack(12)] = sum(arg0 * arg1); }
pid$target::realloc:entry { @bytes[ustack(12)] = sum(arg1); }

pid$target::calloc:entry,
pid$target::realloc:entry
{
    self->inside = 1;
    self->caller = arg0 == NULL ? returns_to : 0;
}

pid$target::calloc:return,
pid$target::realloc:return
{
    self->inside = 0;
}

END
{
    trunc(@bytes, 20);
    printa("%@d bytes from%-4k\n", @bytes);
}
