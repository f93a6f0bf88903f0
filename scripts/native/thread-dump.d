/*
 * Every thread's name, state and native stack, once, with the mutex that it waits for.
 */
#pragma D tool native/thread-dump
#pragma D option quiet

/* This never runs. It declares two variables, as the type of a stack has no name. */
wall-once /0/ { groups[pid, ustack()] = 0; this->none = ustack(); }

/* Every thread is held still while this fires, so the dump shows one instant. */
wall-once
{
    this->stack = ustack();
    this->is_first = !groups[pid, this->stack];
    if (this->is_first)
        groups[pid, this->stack] = ++group_count;
    this->order = 3 * groups[pid, this->stack];

    this->who = strjoin(strjoin(strjoin("\"", threadname), "\" tid "), lltostr(tid));
    this->wait = curlwpsinfo->pr_lock;
    if (this->wait != "") {
        this->wait = strjoin(" waits for ", this->wait);
        if (curlwpsinfo->pr_holder)
            this->wait = strjoin(strjoin(strjoin(this->wait, ", held by \""), curlwpsinfo->pr_holdername),
                strjoin("\" tid ", lltostr(curlwpsinfo->pr_holder)));
        else if (curlwpsinfo->pr_holdername != "")
            this->wait = strjoin(strjoin(this->wait, ", held by "), curlwpsinfo->pr_holdername);
        if (curlwpsinfo->pr_deadlocked)
            @deadlocked[strjoin(this->who, this->wait)] = min(this->order);
        this->wait = strjoin(",", this->wait);
    }

    /* The values sort the rows. The first thread of a group has its stack and comes last, before an empty row. */
    this->row = strjoin(strjoin(strjoin(this->who, ": "), curlwpsinfo->pr_status), this->wait);
    @rows[this->row, this->is_first ? this->stack : this->none, 0] = min(this->order + this->is_first);
    @rows["", this->none, this->order] = min(this->order + 2);
}

tick-1ms
{
    exit(0);
}

END
{
    printa("%s%-4k", @rows);
    printa("deadlock: %s\n", @deadlocked);
}
