/* Pointers into arrays and scratch memory step by the size of what they point to. */
int grid[2][3];
struct node { int value; struct node *next; };

BEGIN
{
	grid[1][2] = 12;
	p = &grid[0][0];
	printf("%d %d\n", *(p + 5), &grid[1][1] - p);
	p += 2;
	*++p = 10;
	printf("%d %d\n", grid[1][0], 2[p]);

	this->list = (struct node *)alloca(2 * sizeof (struct node));
	this->list->next = this->list + 1;
	this->list->next->value = 5;
	printf("%d %d\n", this->list[1].value, this->list[1].next == NULL);
	exit(0);
}
