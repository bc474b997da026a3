// Whether a magnitude that was cut short goes up to the next code.
module dot_round_up #(
    parameter MODE = "nearest_even"  // or "nearest_away", "toward_zero", "up", "down" or "odd"
) (
    input  wire sign,
    input  wire odd,     // the last bit that was kept
    input  wire guard,   // the first that was not
    input  wire sticky,  // any of the others
    output wire up
);
  wire inexact = guard || sticky;
  assign up = MODE == "nearest_even" ? guard && (sticky || odd) :
              MODE == "nearest_away" ? guard :
              MODE == "up"           ? inexact && !sign :
              MODE == "down"         ? inexact && sign :
              MODE == "odd"          ? inexact && !odd : 1'b0;
endmodule
