/*
 * The 20 stacks that ask malloc, calloc and realloc for the most bytes.
 */
#pragma D option quiet

/*
 * One request is counted once, though calloc and realloc may pass it on to malloc: by a call, or by a tail call, which
 * comes after their return probe and has their return address.
 */
inline uintptr_t returns_to = *(uintptr_t *)copyin(uregs[R_SP], 8);

self int inside;
self uintptr_t caller;

pid$target::malloc:entry /!self->inside && returns_to != self->caller/ { @bytes[ustack(12)] = sum(arg0); }
pid$target::calloc:entry  { @bytes[ustack(12)] = sum(arg0 * arg1); }
pid$target::realloc:entry { @bytes[ustack(12)] = sum(arg1); }

pid$target::calloc:entry,
pid$target::realloc:entry
{
    self->inside = 1;
    self->caller = returns_to;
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
