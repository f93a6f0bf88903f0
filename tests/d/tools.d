/* Each tool has variables, inlines and aggregations of its own. */
#pragma D tool first
inline int STEP = 1;
BEGIN { self->n = STEP; @n = sum(self->n); @only = count(); }
END { printa("first %@d\n", @n); }

#pragma D tool second/half
inline string STEP = "two";
#pragma D optional
absent:::nothing, BEGIN { self->n = STEP; @n[self->n, curpsinfo->pr_dmodel] = count(); }

#pragma D tool
BEGIN { self->n += 30; @n = max(self->n); exit(0); }
END { printa("%s %d %@d\n", @second_half_n); printa("%@d %@d %@d\n", @first_n, @only, @n); }
