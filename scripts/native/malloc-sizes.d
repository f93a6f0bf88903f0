/*
 * The distribution of sizes asked of malloc, calloc and realloc.
 */
#pragma D tool native/malloc-sizes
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
        @sizes["malloc (bytes)"] = quantize(arg0);
    self->caller = 0;
}

pid$target::calloc:entry  { @sizes["calloc (bytes)"] = quantize(arg0 * arg1); }
pid$target::realloc:entry { @sizes["realloc (bytes)"] = quantize(arg1); }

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
