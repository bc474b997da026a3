// Shifts right, and sets the last bit if a bit that was set is lost.
module dot_shift_sticky #(
    parameter WIDTH = 27,
    parameter DISTANCE = 8
) (
    input  wire [WIDTH-1:0]    value,
    input  wire [DISTANCE-1:0] distance,
    output reg  [WIDTH-1:0]    shifted
);
  localparam STEPS = $clog2(WIDTH);

  wire [STEPS-1:0] moves = |(distance >> STEPS) ? {STEPS{1'b1}} : distance;
  integer step;
  always @* begin
    shifted = value;
    for (step = STEPS - 1; step >= 0; step = step - 1)
      if (moves[step]) shifted = (shifted >> (1 << step)) | (|(shifted << (WIDTH - (1 << step))));
  end
endmodule
